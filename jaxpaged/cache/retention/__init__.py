"""Retention policies decide which whole pages a sequence keeps."""
