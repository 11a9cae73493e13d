"""The machine that JAX runs on: its memory, cores, number formats and meshes."""
