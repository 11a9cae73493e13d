"""Masks over a context's tokens: those that it holds, and those that a user wants kept."""

import functools
from collections.abc import Callable
from typing import Annotated, Any

import numpy as np

from jaxpaged.api.client import Client, Handle
from jaxpaged.api.pictures import kept_picture
from jaxpaged.cache.groups import GLOBAL
from jaxpaged.cache.spec import KVSpec
from jaxpaged.viz.kept import Kept

Mask = Annotated[np.ndarray, "layers kv_heads tokens"]


class KeptTokens(np.ndarray):
    """Bools ``[layers, kv_heads, tokens]``, from ``ctx.kept``. Calling it gives their picture."""

    _picture: Callable[..., Kept] | None = None

    def __call__(self, start: int = 0, end: int | None = None) -> Kept:
        """Returns a picture of which tokens from ``start`` to ``end`` each layer and head holds."""
        if self._picture is None:
            raise TypeError("only ctx.kept itself can be called for a picture, and no part or copy")
        return self._picture(start, end)

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False) -> Any:
        return array[()] if return_scalar else array  # What is computed from it is a plain array.


def kept_tokens(client: Client, handle: Handle) -> KeptTokens:
    with client.computed(handle) as (engine, context):
        kept, tokens = engine.contexts.kept(context), list(context.token_ids)
    spec, tokenizer = client.inputs.sizes.memory.spec, client.inputs.text.tokenizer
    callable_kept = kept.view(KeptTokens)
    callable_kept._picture = functools.partial(kept_picture, kept, tokens, spec, tokenizer)
    return callable_kept


def checked_mask(given: Any, kept: Mask, spec: KVSpec) -> Mask:
    """Returns a user's mask in the shape of ``kept``. It raises if it asks for a dropped token."""
    if (mask := np.asarray(given)).dtype != bool:
        raise TypeError(f"a mask must be bools, not {mask.dtype}: compare first, as in scores > 0")
    if mask.ndim > 3 or any(
        x not in (1, y) for x, y in zip(mask.shape[::-1], kept.shape[::-1], strict=False)
    ):
        raise ValueError(
            f"the mask has the shape {mask.shape}, which does not broadcast to [layers, kv_heads, "
            f"tokens], here {kept.shape}"
        )
    mask = np.broadcast_to(mask, kept.shape)
    for layer in spec.owners(GLOBAL):
        if len(lost := np.argwhere((mask[layer] & ~kept[layer])[: spec.layers[layer].kv_heads])):
            raise ValueError(
                f"the mask asks for token {lost[0, 1]:,} in head {lost[0, 0]} of layer {layer}, "
                "which has been dropped: pass mask & ctx.kept, or rewind to before that edit"
            )
    return mask
