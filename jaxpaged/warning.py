"""Warnings that point at the user's line, however deep in the package they arise."""

import inspect
import os
import warnings

_PACKAGE = os.path.dirname(__file__) + os.sep


def warn(message: str) -> None:
    # `warnings.warn` takes `skip_file_prefixes` only from Python 3.12.
    frame, level = inspect.currentframe(), 1
    while frame is not None and frame.f_code.co_filename.startswith(_PACKAGE):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, stacklevel=level)
