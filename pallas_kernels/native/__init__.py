"""The kernels for a CPU: C++, in src/, behind ``jax.ffi``."""
