"""Scripted ablations: a grid of runs, a JSON line for each, and a plot. See docs/research.md."""
