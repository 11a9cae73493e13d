"""Migrates a context that was saved in fp8 with no scales, as in format versions 1 and 2."""

import numpy as np

from jaxpaged.api.saving.named import Arrays
from pallas_kernels.formats.fp8 import FP8

_SCALES = {"keys": "key_scales", "values": "value_scales"}
_SATURATED = 0x7E  # The bits of 448, which stood for any larger number too.


def add_scales(saved: Arrays, is_exact: bool) -> bool:
    """Gives each vector that lacks a scale the scale 1, so that it stands for what it did.

    Returns whether to compute the context again, if that can be done: because a number was clipped,
    or because the engine ``is_exact``, and so must give the bits of a fresh run.
    """
    would_differ = False
    for name, codes in list(saved.items()):
        part, _, layer = name.partition("_")
        if part in _SCALES and codes.dtype == FP8 and f"{_SCALES[part]}_{layer}" not in saved:
            saved[f"{_SCALES[part]}_{layer}"] = np.ones(codes.shape[:-1], np.float32)
            would_differ |= is_exact or bool((codes.view(np.uint8) & 0x7F == _SATURATED).any())
    return would_differ
