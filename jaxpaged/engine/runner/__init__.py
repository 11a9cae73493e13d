"""Runs the model and holds the cache on the device, for the engine."""
