"""The engine's own copy of a model, which training the user's module cannot change."""
