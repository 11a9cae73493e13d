"""Commands that need packages which are not installed by default."""

import contextlib
from collections.abc import Iterator


@contextlib.contextmanager
def needing(extra: str) -> Iterator[None]:
    """Turns a failed import into the line that says what to install."""
    try:
        yield
    except ModuleNotFoundError as error:
        remedy = f"pip install 'jaxpaged[{extra}]'"
        raise RuntimeError(f"this command needs {error.name}, which is missing: {remedy}") from None
