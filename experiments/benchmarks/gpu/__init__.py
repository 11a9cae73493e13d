"""The GPU benchmark: ``python -m experiments.benchmarks.gpu``."""
