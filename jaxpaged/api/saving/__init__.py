"""Saves and restores contexts. docs/formats.md describes the files."""
