"""Drives the engine for any number of threads: the loop, its lock, Ctrl-C and waiting."""
