"""Tools for those who work on the kernels and the loaders."""
