"""Kinds of attention that are built from any backend's plain attention."""
