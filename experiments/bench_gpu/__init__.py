"""The GPU benchmark: ``python -m experiments.bench_gpu``."""
