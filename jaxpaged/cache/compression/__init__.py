"""Drops or rewrites the tokens of a cached sequence. ``driver.py`` runs both kinds of edit."""
