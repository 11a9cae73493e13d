"""Draws tokens from logits.

Settings are data to a few small programs. The host knows which of those a batch needs and runs
only them, so that none has a branch, for which a GPU's host would have to wait.
"""

import math
from collections.abc import Sequence
from typing import Annotated, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxpaged import validate
from jaxpaged.device.forks import check_not_forked
from jaxpaged.sampling.logit_adjustments import Logits, copy, penalise
from jaxpaged.sampling.params import CONSTRAINTS, SamplingParams
from jaxpaged.sampling.penalties import Penalties

_SHORTLIST = 64  # A top-k up to this looks only at the blocks that can hold one of the best.
_BLOCK = 32

_DEFAULTS = SamplingParams()
_PENALTIES = ("repetition_penalty", "presence_penalty", "frequency_penalty")
_NEED_HISTORY = (*_PENALTIES, "min_tokens", "logits_processor", *CONSTRAINTS)

# Between them, these run every program here.
WARMUP_PARAMS = (
    SamplingParams(temperature=0),
    SamplingParams(top_k=1, top_p=0.5),
    SamplingParams(top_k=_SHORTLIST + 1, top_p=0.5),
)


class DrawSettings(NamedTuple):
    """Everything but the logits that each row's draw depends on."""

    seed: Annotated[Any, "rows 2"]  # 64 bits, as uint32.
    sample: Any
    position: Any
    top_k: Any
    temperature: Any
    top_p: Any
    min_p: Any

    @classmethod
    def of(cls, rows: Sequence[tuple[SamplingParams, int, int, int]]) -> "DrawSettings":
        """Takes each row's params, seed, sample index and position."""
        params, seeds, samples, positions = zip(*rows, strict=True)
        return cls(
            seed=np.array([divmod(seed, 2**32) for seed in seeds], np.uint32),
            sample=np.array(samples, np.int32),
            position=np.array(positions, np.int32),
            top_k=np.array([p.top_k for p in params], np.int32),
            temperature=np.array([min(p.temperature, 1e30) for p in params], np.float32),
            top_p=np.array([p.top_p for p in params], np.float32),
            min_p=np.array([p.min_p for p in params], np.float32),
        )


class DrawResults(NamedTuple):
    """What each row drew. The log-probabilities are those of the raw logits."""

    tokens: Any
    logprobs: Any
    log_total: Any  # The log-sum-exp of the raw logits.
    allowed: Any  # False where every token was ruled out, so that the one drawn means nothing.


def sample(
    logits: Annotated[Array, "rows vocab"],
    params: SamplingParams | Sequence[SamplingParams],
    positions: Annotated[ArrayLike, "rows"],
    *,
    samples: Annotated[ArrayLike, "rows"] | None = None,
) -> Annotated[Array, "rows"]:
    """Draws a token for each row of logits, just as ``LLM`` does. It also works under ``jit``.

    Args:
        logits: ``[rows, vocab]``, as ``step`` returns them.
        params: One value, or one for each row. Each needs a ``seed``, unless it is greedy.
        positions: ``[rows]``: where each token will stand, which is its sequence's length.
        samples: ``[rows]``: each row's sample index. The default is ``first_sample``, plus the
            row's number modulo ``n`` if one ``params`` serves all rows.

    Returns:
        int32 ids, ``[rows]``. Under a trace, a row with no token to draw gets -1.

    Raises:
        ValueError: A setting needs the earlier tokens, as do the penalties, ``min_tokens``,
            ``logits_processor`` and constraints. ``logit_bias`` and ``suppress_tokens`` apply.
        RuntimeError: Outside a trace, a row is not finite or has every token ruled out.
    """
    check_not_forked()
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
    for name in _NEED_HISTORY:
        if any(getattr(p, name) != getattr(_DEFAULTS, name) for p, _ in each):
            raise ValueError(
                f"sample has no generated ids, which {name} needs: apply it yourself, or use LLM"
            )
    draws = DrawSettings.of([(p, p.seed or 0, index, 0) for p, index in each])
    draws = draws._replace(position=jnp.broadcast_to(validate.int32s("positions", positions), rows))
    if samples is not None:
        draws = draws._replace(sample=jnp.broadcast_to(validate.int32s("samples", samples), rows))
    biases = {i: Penalties(p) for i, (p, _) in enumerate(each) if p.logit_bias or p.suppress_tokens}
    for bias in biases.values():
        validate.in_vocabulary("logit_bias or suppress_tokens", bias.ids, logits.shape[1])
    biased = penalise(copy(logits), biases) if biases else logits
    tokens = _drawn_or_none(draw(biased, draws, logits))
    if not validate.is_traced(tokens) and (failed := np.flatnonzero(np.asarray(tokens) < 0)).size:
        raise RuntimeError(
            f"row {failed[0]} has no token to draw: its logits are not finite, as when the model "
            "has overflowed, or every token is ruled out"
        )
    return tokens


@jax.jit
def _drawn_or_none(picks: DrawResults) -> Array:
    return jnp.where(jnp.isfinite(picks.log_total) & picks.allowed, picks.tokens, -1)


def log_probability(logits: Logits, tokens: Annotated[Array, "rows"]) -> Annotated[Array, "rows"]:
    chosen = jnp.take_along_axis(logits, tokens[:, None], axis=1)[:, 0]
    return chosen - jax.nn.logsumexp(logits, axis=1)


def draw(logits: Logits, draws: DrawSettings, raw: Logits | None = None) -> DrawResults:
    """Draws a token for each row. The settings in ``draws`` are on the host.

    ``raw`` is the logits before penalties and masks. The same programs run with and without it, so
    one row's penalties cannot change how another's results are rounded.
    """
    raw = logits if raw is None else raw
    random, vocab = draws.temperature > 0, logits.shape[1]
    if not random.any():
        return _greedy(logits, raw)
    top_k = np.where(random & (draws.top_k < vocab), draws.top_k, 0)
    top_p = np.where(random, draws.top_p, 1)
    short = (top_k > 0) & (top_k <= _SHORTLIST) & (vocab > _SHORTLIST * _BLOCK)

    # A row's filters come down to the largest gap that they let through. Nothing is sorted.
    gaps, cutoff = _gaps(logits, draws.temperature)
    if (top_k * ~short).any():
        cutoff = _cut_by_count(gaps, cutoff, top_k * ~short)
    if (top_p[~short] < 1).any():
        cutoff = _cut_by_mass(gaps, cutoff, np.where(short, 1, top_p))
    if short.any():
        cutoff = _cut_on_shortlist(gaps, cutoff, top_k * short, top_p)
    return _random(logits, raw, gaps, cutoff, draws)


@jax.jit
def _greedy(logits: Array, raw: Array) -> DrawResults:
    logits = logits.astype(jnp.float32)
    return _picks(_argmax(logits), logits, raw)


@jax.jit
def _random(
    logits: Array, raw: Array, gaps: Array, cutoff: Array, draws: DrawSettings
) -> DrawResults:
    logits = logits.astype(jnp.float32)
    weights = _weights(gaps, jnp.minimum(cutoff, -jnp.log(draws.min_p)))
    tokens = jnp.where(draws.temperature > 0, _categorical(weights, draws), _argmax(logits))
    return _picks(tokens, logits, raw)


def _picks(tokens: Array, logits: Array, raw: Array) -> DrawResults:
    # The next step embeds every row's token, even one that came from NaNs.
    tokens = jnp.minimum(tokens, logits.shape[1] - 1).astype(jnp.int32)
    raw, row = raw.astype(jnp.float32), jnp.arange(len(tokens))
    log_total = jax.nn.logsumexp(raw, axis=1)
    logprobs, allowed = raw[row, tokens] - log_total, logits[row, tokens] > -jnp.inf
    return DrawResults(tokens=tokens, logprobs=logprobs, log_total=log_total, allowed=allowed)


def _argmax(x: Array) -> Array:
    """Finds the best block first, since on a CPU XLA vectorises ``max`` but not ``argmax``."""
    blocks = in_blocks(x, 256, -jnp.inf)
    block = blocks.max(axis=2).argmax(axis=1)
    return block * 256 + blocks[jnp.arange(len(x)), block].argmax(axis=1)


@jax.jit
def _gaps(logits: Array, temperature: Array) -> tuple[Array, Array]:
    """Returns each token's gap behind the best, so its weight is exp(-gap), and no cutoff."""
    logits = logits.astype(jnp.float32)
    gaps = jnp.abs(logits.max(axis=1, keepdims=True) - logits)
    gaps /= jnp.where(temperature > 0, temperature, 1)[:, None]
    return gaps, jnp.full_like(gaps[:, 0], jnp.inf)


def _weights(gaps: Array, cutoff: Array) -> Array:
    return jnp.where(gaps <= cutoff[:, None], jnp.exp(-gaps), 0)


@jax.jit
def _cut_by_count(gaps: Array, cutoff: Array, top_k: Array) -> Array:
    return jnp.where(top_k > 0, _smallest_reaching(gaps, jnp.ones(()), top_k), cutoff)


@jax.jit
def _cut_by_mass(gaps: Array, cutoff: Array, top_p: Array) -> Array:
    weights = _weights(gaps, cutoff)
    found = _smallest_reaching(gaps, weights, top_p * weights.sum(axis=1))
    return jnp.where(top_p < 1, jnp.minimum(cutoff, found), cutoff)


@jax.jit
def _cut_on_shortlist(gaps: Array, cutoff: Array, top_k: Array, top_p: Array) -> Array:
    blocks, row = in_blocks(gaps, _BLOCK, jnp.inf), jnp.arange(len(gaps))
    _, best = lax.top_k(-blocks.min(axis=2), _SHORTLIST)
    listed = blocks[row[:, None], best].reshape(len(gaps), -1)
    by_count = -lax.top_k(-listed, _SHORTLIST)[0][row, top_k - 1]
    return jnp.where(top_k > 0, _cut_by_mass(listed, by_count, top_p), cutoff)


def _smallest_reaching(gaps: Array, weights: Array, target: Array) -> Array:
    """Returns the smallest gap such that the tokens within it weigh ``target``.

    It bisects on the bits, since non-negative floats are ordered as their bits are.
    """
    bits = lax.bitcast_convert_type(gaps, jnp.int32)

    def decide(index: Array, found: Array) -> Array:
        trial = found | (2**30 >> index)
        enough = jnp.where(bits < trial[:, None], weights, 0).sum(axis=1) >= target
        return jnp.where(enough, found, trial)

    found = lax.fori_loop(0, 31, decide, jnp.zeros(len(gaps), jnp.int32))
    found = jnp.minimum(found, np.float32(np.inf).view(np.int32))
    return lax.bitcast_convert_type(found, jnp.float32)


def _categorical(weights: Array, draws: DrawSettings) -> Array:
    """Draws a block and then a token by Gumbel-max: exact, with 2 sqrt(vocab) random numbers."""
    size = 2 ** math.ceil(math.log2(weights.shape[1]) / 2)
    blocks = in_blocks(weights, size, 0)

    def noise(seed: Array, sample: Array, position: Array) -> Array:
        key = jax.random.wrap_key_data(seed, impl="threefry2x32")
        key = jax.random.fold_in(jax.random.fold_in(key, sample), position)
        return jax.random.gumbel(key, (2, size), jnp.float32)

    gumbel = jax.vmap(noise)(draws.seed, draws.sample, draws.position)
    block = (jnp.log(blocks.sum(axis=2)) + gumbel[:, 0, : blocks.shape[1]]).argmax(axis=1)
    inside = jnp.log(blocks[jnp.arange(len(blocks)), block]) + gumbel[:, 1]
    return block * size + inside.argmax(axis=1)


def in_blocks(x: Array, size: int, padding: float) -> Array:
    """Pads and reshapes ``[rows, vocab]`` to ``[rows, blocks, size]``."""
    padded = jnp.pad(x, ((0, 0), (0, -x.shape[1] % size)), constant_values=padding)
    return padded.reshape(len(x), -1, size)
