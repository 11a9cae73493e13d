"""A cache as arrays: the value that users hold, its checks, and its way into pages."""
