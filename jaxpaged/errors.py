"""The errors that are ours. Each message names the cause and the remedy."""


class OutOfPages(RuntimeError):
    """A request needs more pages than the pools can give it."""


class TooLong(ValueError):
    """A prompt is past ``max_len``, or past the limit of a text."""


class CheckpointError(RuntimeError):
    """A model or a saved context is unreadable, or does not match."""


def not_finite(what: str, dtype: object, kv_dtype: object = None) -> RuntimeError:
    """For numbers that hold a NaN or an infinity."""
    cache = "" if kv_dtype is None or kv_dtype == dtype else f", with a cache in {kv_dtype}"
    return RuntimeError(
        f"{what} are not finite, so the model has overflowed in {dtype}{cache}: "
        "use a dtype of a wider range, or check the weights"
    )
