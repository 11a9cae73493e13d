"""The package's own errors. Each message names the cause and the remedy."""

import contextlib
from collections.abc import Iterator


class OutOfPages(RuntimeError):
    """Raised when a request or a context needs more pages than the pools can give it.

    The ``LLM`` and its contexts work as before. Close contexts, or raise ``kv_memory``.
    """


class TooLong(ValueError):
    """A prompt is past ``max_len``, or past the limit of a text."""


class CheckpointError(RuntimeError):
    """Raised when a model, an adapter or a saved context cannot be read, or does not match.

    The cause may be a missing or damaged file, a failed download, or a save of another model.
    """


def not_finite(what: str, dtype: object, kv_dtype: str | None = None) -> RuntimeError:
    """Returns the error for a model's results that hold a NaN or an infinity."""
    cache = "" if kv_dtype in (None, str(dtype)) else f", with a cache in {kv_dtype}"
    return RuntimeError(
        f"{what} are not finite, so the model has overflowed in {dtype}{cache}: "
        "use a dtype of a wider range, or check the weights"
    )


@contextlib.contextmanager
def needs_extra(extra: str) -> Iterator[None]:
    """Turns a failed import into an error that says what to install."""
    try:
        yield
    except ModuleNotFoundError as error:
        remedy = f"pip install 'jaxpaged[{extra}]'"
        raise RuntimeError(f"this needs {error.name}, which is missing: {remedy}") from None
