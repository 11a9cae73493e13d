"""Drawing tokens from logits. Settings are data, so one compiled program serves them all."""

import math
from collections.abc import Sequence
from typing import Annotated, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxpaged import validate
from jaxpaged.params import SamplingParams

_SHORTLIST = 64  # A top-k up to this looks only at the blocks that can hold one of the best.
_BLOCK = 32


class Draws(NamedTuple):
    """Everything but the logits that each row's draw depends on."""

    seed: Annotated[Any, "rows 2"]  # 64 bits, as uint32.
    sample: Any
    position: Any
    top_k: Any
    temperature: Any
    top_p: Any
    min_p: Any

    @classmethod
    def of(cls, rows: Sequence[tuple[SamplingParams, int, int, int]]) -> "Draws":
        """From each row's params, seed, sample index and position."""
        params, seeds, samples, positions = zip(*rows, strict=True)
        return cls(
            np.array([divmod(seed, 2**32) for seed in seeds], np.uint32),
            *np.array([samples, positions, [p.top_k for p in params]], np.int32),
            *np.array([(min(p.temperature, 1e30), p.top_p, p.min_p) for p in params], np.float32).T,
        )


def sample(
    logits: Annotated[Array, "rows vocab"],
    params: SamplingParams | Sequence[SamplingParams],
    positions: Annotated[ArrayLike, "rows"],
    *,
    samples: Annotated[ArrayLike, "rows"] | None = None,
) -> Annotated[Array, "rows"]:
    """Draws a token for each row, just as ``LLM`` does.

    ``positions`` is where each token will stand, which is its sequence's length. ``params`` is one
    value or one for each row. ``samples`` is each row's sample index: by default ``first_sample``
    plus, where one value serves all rows, the row's number modulo ``n``.
    """
    if jnp.ndim(logits) != 2:
        raise ValueError(f"logits must be [rows, vocab], not {jnp.shape(logits)}")
    rows = len(logits)
    if isinstance(params, SamplingParams):
        each = [(params, params.first_sample + row % params.n) for row in range(rows)]
    else:
        each = [(p, p.first_sample) for p in params]
    if len(each) != rows:
        raise ValueError(f"there are {len(each)} params for {rows} rows: give one, or one a row")
    if any(p.seed is None and p.temperature > 0 for p, _ in each):
        raise ValueError("sample is a pure function, so it needs SamplingParams(seed=...)")
    if any(p.logits_processor for p, _ in each):
        raise ValueError("sample has no generated ids for a logits_processor: apply it yourself")
    draws = Draws.of([(p, p.seed or 0, index, 0) for p, index in each])
    draws = draws._replace(position=jnp.broadcast_to(validate.int32s("positions", positions), rows))
    if samples is not None:
        draws = draws._replace(sample=jnp.broadcast_to(validate.int32s("samples", samples), rows))
    return draw(logits, draws)


def log_probability(
    logits: Annotated[Array, "rows vocab"], tokens: Annotated[Array, "rows"]
) -> Annotated[Array, "rows"]:
    chosen = jnp.take_along_axis(logits, tokens[:, None], axis=1)[:, 0]
    return chosen - jax.nn.logsumexp(logits, axis=1)


@jax.jit
def draw(logits: Annotated[Array, "rows vocab"], draws: Draws) -> Annotated[Array, "rows"]:
    logits = logits.astype(jnp.float32)
    greedy, random = _argmax(logits), draws.temperature > 0

    def draw_random() -> Array:
        # How far each token is behind the best, so its weight is exp(-gap).
        gaps = jnp.abs(logits.max(axis=1, keepdims=True) - logits)
        gaps /= jnp.where(random, draws.temperature, 1)[:, None]
        weights = jnp.where(gaps <= _cutoff(gaps, draws)[:, None], jnp.exp(-gaps), 0)
        return jnp.where(random, _categorical(weights, draws), greedy)

    return lax.cond(random.any(), draw_random, lambda: greedy)


def _argmax(x: Array) -> Array:
    """The best block, then the best in it: XLA vectorises ``max`` on a CPU, but not ``argmax``."""
    blocks = _blocks(x, 256, -jnp.inf)
    block = blocks.max(axis=2).argmax(axis=1)
    return block * 256 + blocks[jnp.arange(len(x)), block].argmax(axis=1)


def _cutoff(gaps: Array, draws: Draws) -> Array:
    """The largest gap that each row's filters let through. Nothing is sorted."""
    vocab, random = gaps.shape[1], draws.temperature > 0
    top_k = jnp.where(draws.top_k < vocab, draws.top_k, 0)

    def search(gaps: Array) -> Array:
        by_k = _smallest_reaching(gaps, jnp.ones(()), top_k, random & (top_k > 0))
        weights = jnp.where(gaps <= by_k[:, None], jnp.exp(-gaps), 0)
        mass = draws.top_p * weights.sum(axis=1)
        return jnp.minimum(
            by_k, _smallest_reaching(gaps, weights, mass, random & (draws.top_p < 1))
        )

    def search_shortlist(gaps: Array) -> Array:
        blocks = _blocks(gaps, _BLOCK, jnp.inf)
        _, best = lax.top_k(-blocks.min(axis=2), _SHORTLIST)
        return search(blocks[jnp.arange(len(gaps))[:, None], best].reshape(len(gaps), -1))

    cutoff = -jnp.log(draws.min_p)
    filtered = random & ((top_k > 0) | (draws.top_p < 1))
    searches = [(filtered, search)]
    if vocab > _SHORTLIST * _BLOCK:
        short = (top_k > 0) & (top_k <= _SHORTLIST)
        searches = [(filtered & short, search_shortlist), (filtered & ~short, search)]
    for rows, find in searches:
        found = lax.cond(rows.any(), find, lambda gaps: jnp.zeros_like(gaps[:, 0]), gaps)
        cutoff = jnp.where(rows, jnp.minimum(cutoff, found), cutoff)
    return cutoff


def _smallest_reaching(gaps: Array, weights: Array, target: Array, wanted: Array) -> Array:
    """The least gap whose tokens and their betters weigh ``target``; inf where not ``wanted``.

    It bisects on the bits, since non-negative floats are ordered as their bits are.
    """
    bits = lax.bitcast_convert_type(gaps, jnp.int32)

    def decide(index: Array, found: Array) -> Array:
        trial = found | (2**30 >> index)
        enough = jnp.where(bits < trial[:, None], weights, 0).sum(axis=1) >= target
        return jnp.where(enough, found, trial)

    found = lax.fori_loop(0, 31 * wanted.any(), decide, jnp.zeros(len(gaps), jnp.int32))
    found = jnp.minimum(found, np.float32(np.inf).view(np.int32))
    return jnp.where(wanted, lax.bitcast_convert_type(found, jnp.float32), jnp.inf)


def _categorical(weights: Array, draws: Draws) -> Array:
    """Gumbel-max over blocks and then inside one: exact, with 2 sqrt(vocab) random numbers."""
    size = 2 ** math.ceil(math.log2(weights.shape[1]) / 2)
    blocks = _blocks(weights, size, 0)

    def noise(seed: Array, sample: Array, position: Array) -> Array:
        key = jax.random.wrap_key_data(seed, impl="threefry2x32")
        key = jax.random.fold_in(jax.random.fold_in(key, sample), position)
        return jax.random.gumbel(key, (2, size), jnp.float32)

    gumbel = jax.vmap(noise)(draws.seed, draws.sample, draws.position)
    block = (jnp.log(blocks.sum(axis=2)) + gumbel[:, 0, : blocks.shape[1]]).argmax(axis=1)
    inside = jnp.log(blocks[jnp.arange(len(blocks)), block]) + gumbel[:, 1]
    return block * size + inside.argmax(axis=1)


def _blocks(x: Array, size: int, padding: float) -> Array:
    padded = jnp.pad(x, ((0, 0), (0, -x.shape[1] % size)), constant_values=padding)
    return padded.reshape(len(x), -1, size)
