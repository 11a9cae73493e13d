"""Kim et al., "KVzip: Query-Agnostic KV Cache Compression with Context Reconstruction"."""

import dataclasses
import functools
import itertools
from typing import Annotated, Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxpaged import validate
from jaxpaged.cache.compression.tokens import Probe, Scores, Tokens
from jaxpaged.cache.registry import register

# The paper's two requests. The second is followed by the last few tokens before its chunk.
_ASK_FIRST = "\n\nRepeat the previous context exactly."
_ASK_LATER = "\n\nRepeat the part of the previous context exactly, starting with"
_CUE_TOKENS = 8

_QUERY_BLOCK, _KEY_BLOCK = 64, 256
_FLOOR = -1e30  # A finite running maximum, so that a masked block never computes inf - inf.


@register
@dataclasses.dataclass(frozen=True)
class KVzip:
    """Asks the model to repeat the context, and ranks tokens by the most attention that they get.

    It needs no question, and costs about 2.5 more prefills. If the context starts with the chat
    template's opening, those tokens stay and are not asked for.

    Args:
        chunk: How many tokens are repeated at a time. ``max_len`` must leave room for them.
        sinks: How many first tokens always stay.
        plus: Also weighs attention by its effect on the residual stream, as KVzip+ does
            (https://arxiv.org/abs/2601.07891).

    Paper: https://arxiv.org/abs/2505.23416
    """

    chunk: int = 2048
    sinks: int = 4
    plus: bool = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "chunk", validate.integer("chunk", self.chunk))
        object.__setattr__(self, "sinks", validate.integer("sinks", self.sinks, least=0))
        validate.flag("plus", self.plus)

    @property
    def always_keeps(self) -> int:
        """The smallest budget that this score can work with."""
        return self.sinks

    def probes(self, token_ids: list[int], tokenizer: Any) -> list[Probe]:
        """Returns, for each chunk, a request to repeat it and then the chunk itself."""
        if tokenizer is None:
            raise ValueError("KVzip asks the model in words, so it needs a model with a tokenizer")
        opening, closing = _around_a_message(tokenizer)
        first, probes = len(opening) if token_ids[: len(opening)] == opening else 0, []
        for start in range(first, len(token_ids), self.chunk):
            ask = tokenizer.encode_continuation(_ASK_LATER if start > first else _ASK_FIRST)
            cue = token_ids[max(start - _CUE_TOKENS, start - self.chunk, first) : start]
            chunk = token_ids[start : start + self.chunk]
            probes.append(Probe([*ask, *cue, *closing, *chunk], start, start + len(chunk)))
        return probes

    def __call__(self, tokens: Tokens) -> Scores:
        probe, (kv_heads, _, dim) = tokens.probe, tokens.keys.shape
        queries = tokens.rotate(probe.queries, probe.positions) * tokens.scale
        queries = queries.reshape(kv_heads, -1, len(probe.positions), dim)
        is_sink = tokens.filled & (tokens.positions < self.sinks)
        # The softmax is over the sinks, the chunk and the probe alone.
        seen = is_sink | tokens.scored | (tokens.positions >= probe.positions[0])
        damping = (
            jnp.linalg.norm(probe.hidden, axis=1) if self.plus else jnp.ones(len(probe.positions))
        )
        positions = jnp.where(seen, tokens.positions, -1)
        weights = _highest_weights(
            queries, probe.positions, damping, tokens.keys, tokens.bias, positions, tokens.sinks
        )
        if self.plus:
            weights *= _projected_norms(tokens.values, tokens.output_projection)
        return jnp.where(is_sink, jnp.inf, weights.max(axis=1))


def _around_a_message(tokenizer: Any) -> tuple[list[int], list[int]]:
    """Returns the ids that the chat template puts before a user's text, and after it."""
    if not tokenizer.chat_template:
        return [], tokenizer.encode_continuation("\n")
    options = {"enable_thinking": False} if "enable_thinking" in tokenizer.chat_template else None
    both = [
        tokenizer.encode_chat([{"role": "user", "content": x}], chat_template_kwargs=options)
        for x in ("A", "B")
    ]
    return _common_start(*both), _common_start(*(ids[::-1] for ids in both))[::-1]


def _common_start(a: list[int], b: list[int]) -> list[int]:
    equal = itertools.takewhile(lambda pair: pair[0] == pair[1], zip(a, b, strict=False))
    return [x for x, _ in equal]


@jax.jit
def _projected_norms(
    values: Annotated[Array, "kv_heads tokens dim"], projection: Annotated[Array, "heads dim width"]
) -> Annotated[Array, "kv_heads group tokens"]:
    """Returns the L2 norm of each projected value, from a Gram matrix and so without the width."""
    einsum, (kv_heads, _, dim) = functools.partial(jnp.einsum, precision="highest"), values.shape
    gram = einsum("hdw,hew->hde", projection, projection).reshape(kv_heads, -1, dim, dim)
    squares = (einsum("htd,hgde->htge", values, gram) * values[:, :, None]).sum(axis=3)
    return jnp.sqrt(jnp.maximum(squares, 0)).swapaxes(1, 2)


@jax.jit
def _highest_weights(
    queries: Annotated[Array, "kv_heads group n dim"],
    query_positions: Annotated[Array, "n"],
    damping: Annotated[Array, "n"],
    keys: Annotated[Array, "kv_heads tokens dim"],
    bias: Annotated[Array, "kv_heads tokens"],
    positions: Annotated[Array, "kv_heads tokens"],
    learned_sinks: Annotated[Array, "heads"] | None,
) -> Annotated[Array, "kv_heads group tokens"]:
    """Returns the highest weight, over its query's ``damping``, of each key before the queries.

    A position of -1 leaves a key or a query out. The work follows those that are left.
    """
    kv_heads, group, _, dim = queries.shape
    size, heads = positions.shape[1], jnp.arange(kv_heads)[:, None]
    # The keys that count move to the front, so that blocks of the others are never visited.
    room = size + -size % _KEY_BLOCK
    place = jnp.where(positions >= 0, (positions >= 0).cumsum(axis=1) - 1, room)
    order = jnp.full((kv_heads, room), size).at[heads, place].set(jnp.arange(size), mode="drop")
    keys, bias = (x.at[heads, order].get(mode="fill", fill_value=0) for x in (keys, bias))
    positions = positions.at[heads, order].get(mode="fill", fill_value=validate.INT32_MAX)

    # A chunk is no longer than its probe, so these blocks hold it. Their logits serve both passes.
    front = min(room, len(query_positions) + _KEY_BLOCK - 1) // _KEY_BLOCK

    def blocks_up_to(position: Array) -> Array:
        return -(-(positions <= position).sum(axis=1).max() // _KEY_BLOCK)

    def add_queries(index: Array, highest: Array) -> Array:
        own = functools.partial(_block, index=index, size=_QUERY_BLOCK)
        block, at = own(queries, axis=2).reshape(kv_heads, -1, dim), own(query_positions)

        def logits_of(
            start: Array | int, count: int
        ) -> Annotated[Array, "kv_heads group queries keys"]:
            some = functools.partial(
                lax.dynamic_slice_in_dim, start_index=start, slice_size=count, axis=1
            )
            logits = jnp.einsum("hqd,hkd->hqk", block, some(keys), precision="highest")
            logits += some(bias)[:, None]
            is_earlier = some(positions)[:, None, None] <= at[:, None]
            return jnp.where(is_earlier, logits.reshape(kv_heads, group, len(at), -1), -jnp.inf)

        def add_to_softmax(nth: Array, sums: _Sums) -> _Sums:
            return sums.add(logits_of(nth * _KEY_BLOCK, _KEY_BLOCK))

        first = logits_of(0, front * _KEY_BLOCK)
        sums = _Sums(jnp.float32(_FLOOR), jnp.float32(0)).add(first)
        if learned_sinks is not None:
            sums = sums.add(learned_sinks.reshape(kv_heads, group, 1, 1))
        top, total = lax.fori_loop(front, blocks_up_to(at.max()), add_to_softmax, sums)
        log_divisors = jnp.where(at >= 0, top + jnp.log(total * own(damping)), jnp.inf)

        def with_logits(highest: Array, start: Array | int, logits: Array) -> Array:
            old = lax.dynamic_slice_in_dim(highest, start, logits.shape[3], axis=2)
            new = jnp.maximum(old, (logits - log_divisors[..., None]).max(axis=2))
            return lax.dynamic_update_slice_in_dim(highest, new, start, axis=2)

        def add_keys(nth: Array, highest: Array) -> Array:
            return with_logits(highest, nth * _KEY_BLOCK, logits_of(nth * _KEY_BLOCK, _KEY_BLOCK))

        return lax.fori_loop(
            front, blocks_up_to(query_positions[0] - 1), add_keys, with_logits(highest, 0, first)
        )

    blocks = -(-(query_positions >= 0).sum() // _QUERY_BLOCK)
    highest = lax.fori_loop(0, blocks, add_queries, jnp.full((kv_heads, group, room), -jnp.inf))
    return jnp.take_along_axis(jnp.exp(highest), place[:, None], 2, "fill", 0)


class _Sums(NamedTuple):
    """A running softmax's highest logit, and its sum of exponentials relative to that."""

    top: Array
    total: Array

    def add(self, logits: Array) -> "_Sums":
        top = jnp.maximum(self.top, logits.max(axis=-1))
        return _Sums(
            top,
            self.total * jnp.exp(self.top - top) + jnp.exp(logits - top[..., None]).sum(axis=-1),
        )


def _block(x: Array, index: Array, size: int, axis: int = 0) -> Array:
    return lax.dynamic_slice_in_dim(x, index * size, size, axis)
