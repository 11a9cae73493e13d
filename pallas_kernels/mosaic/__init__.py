"""The Mosaic GPU kernels. They need JAX 0.11.2 or later."""
