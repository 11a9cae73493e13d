"""The Mosaic GPU kernels. Only ``target`` may be imported before JAX 0.11.2."""
