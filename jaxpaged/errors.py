"""The errors that are ours. Each message names the cause and the remedy."""


class OutOfPages(RuntimeError):
    """A request needs more pages than the pools can give it."""


class CheckpointError(RuntimeError):
    """A model or a saved context is unreadable, or does not match."""
