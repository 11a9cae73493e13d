"""One step of a model over a cache, as a pure function."""

import dataclasses
import functools
from typing import Annotated, Any, NamedTuple, Protocol, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxpaged import validate
from jaxpaged.cache.compression.passing import AttentionRecord
from jaxpaged.cache.paged import PagedKV
from jaxpaged.cache.ragged import indptr, locate, repeat_last
from jaxpaged.cache.reference.dense import DenseKV, DenseStep
from jaxpaged.cache.spec import KVSpec
from jaxpaged.cache.status import Status, check_slots, refuse
from jaxpaged.cache.step import PagedStep, StepKind
from jaxpaged.device.forks import check_not_forked
from jaxpaged.device.sharding import replicated
from jaxpaged.models.batch import Batch
from jaxpaged.models.weights.linear import matmul_backend

KV = TypeVar("KV", PagedKV, DenseKV)


class Model(Protocol):
    """A Flax module whose layers each call ``kv.attend`` once."""

    @property
    def kv_spec(self) -> KVSpec: ...

    def __call__(
        self, tokens: Annotated[Array, "tokens"], kv: Any
    ) -> tuple[Annotated[Array, "tokens hidden"], Any]: ...

    def logits(self, hidden: Annotated[Array, "rows hidden"]) -> Annotated[Array, "rows vocab"]: ...


class ModelOutputs(NamedTuple):
    """The model's outputs before its head. Those of a refused row mean nothing."""

    tokens: Annotated[Array, "tokens hidden"]
    last: Annotated[Array, "rows hidden"]
    records: dict[int, AttentionRecord]  # If the step is observed.


def step(
    model: Model,
    kv: KV,
    batch: Batch,
    all_logits: bool = False,
    *,
    sparse: Annotated[ArrayLike, "rows"] | None = None,
) -> tuple[Annotated[Array, "rows|tokens vocab"], KV, Annotated[Array, "rows"]]:
    """Runs the model on a batch, and appends its tokens to the cache.

    Args:
        model: A loaded model, or a module of your own with a ``kv_spec``.
        kv: A ``PagedKV`` or ``DenseKV``. It stays valid, so it is copied unless a ``jit`` of yours
            donates it.
        batch: The tokens that each sequence appends.
        all_logits: Whether to return logits for every token, and not only for each row's last.
        sparse: For a cache that was made with ``sparse=``, which rows are past their prompts and
            read sparsely: one bool, or one for each row. By default, the rows of one token are.

    Returns:
        The float32 logits, the next cache, and a ``Status`` for each row. The logits are zero for
        an idle or refused row, and NaN for one that overflowed.
    """
    check_not_forked()
    if not isinstance(kv, PagedKV | DenseKV) or not isinstance(batch, Batch):
        raise TypeError("step takes a model, a PagedKV or DenseKV, and a Batch, in that order")
    if model.kv_spec != kv.spec:
        raise ValueError("this cache was made for another model: create one from model.kv_spec")
    arrays = {x: validate.int32s(x, getattr(batch, x)) for x in ("slots", "tokens", "counts")}
    slots, tokens, counts = arrays.values()
    if not (
        slots.ndim == tokens.ndim == 1
        and slots.shape == counts.shape
        and slots.size
        and tokens.size
    ):
        shapes = {name: x.shape for name, x in arrays.items()}
        raise ValueError(f"a batch needs a count for each slot, and flat tokens: got {shapes}")
    if isinstance(tokens, np.ndarray) and not batch._decoding:
        # Prompts of like length share a program. A row that runs into the padding is refused.
        size = max(16, 2 ** int(np.log2(len(tokens))) // 4)
        arrays["tokens"] = np.pad(tokens, (0, -len(tokens) % size), constant_values=-1)
    batch = dataclasses.replace(batch, **arrays)
    logits, kv, status = _step(model, kv, batch, _sparse_rows(kv, batch, sparse), all_logits)
    return logits[: len(tokens)] if all_logits else logits, kv, status


def _sparse_rows(kv: KV, batch: Batch, sparse: Any) -> Array | None:
    """Returns which rows read sparsely, or None if that cannot differ from row to row."""
    if not isinstance(kv, PagedKV) or kv.sparse is None:
        if sparse is not None:
            raise ValueError("sparse= needs a cache from PagedKV.create(..., sparse=...)")
        return None
    if sparse is None:
        return None if batch._decoding else batch.counts == 1
    rows = jnp.asarray(sparse)
    if rows.dtype != bool or rows.shape not in ((), batch.slots.shape):
        raise ValueError(
            f"sparse must be a bool, or one for each row: got {rows.dtype}{rows.shape}"
        )
    return jnp.broadcast_to(rows, batch.slots.shape)


@functools.partial(jax.jit, static_argnums=4)
def _step(
    model: Model, kv: KV, batch: Batch, sparse_rows: Array | None, all_logits: bool
) -> tuple[Array, KV, Array]:
    kind = StepKind("decode" if batch._decoding and sparse_rows is None else "mixed")
    run, given, every, last = _run_layers(model, kv, batch, kind, sparse_rows)
    logits = apply_head(model, every if all_logits else last, _backend(kv))
    row, _, live = locate(given, len(every))
    # A model may rule tokens out with -inf, so only the best logit has to be finite.
    bad_logits, bad_tokens = ~jnp.isfinite(logits.max(axis=1)), ~jnp.isfinite(every).all(axis=1)
    bad_tokens |= all_logits and bad_logits
    overflowed = jnp.zeros(len(given), bool).at[row].max(live & bad_tokens, mode="drop")
    overflowed |= not all_logits and bad_logits
    kv, status = run.finish(overflowed & (run.counts > 0))

    # NaN stays NaN, so that a loop which ignores the status cannot take it for a result.
    fill = jnp.where(status == Status.NOT_FINITE, jnp.nan, 0)
    done = (status == Status.OK) & (given > 0)
    if all_logits:
        done, fill = live & done[row], jnp.where(live, fill[row], 0)
    return jnp.where(done[:, None], logits, fill[:, None]), kv, status


def apply_head(
    model: Model, states: Annotated[Array, "rows hidden"], backend: str
) -> Annotated[Array, "rows vocab"]:
    with matmul_backend(backend):
        return model.logits(states).astype(jnp.float32)


def _backend(kv: PagedKV | DenseKV) -> str:
    return kv.backend if isinstance(kv, PagedKV) else "xla"


def advance(
    model: Model,
    kv: PagedKV,
    batch: Batch,
    kind: StepKind,
    sparse_rows: Annotated[Array, "rows"] | None = None,
    tentative_rows: Annotated[Array, "rows"] | None = None,
) -> tuple[ModelOutputs, PagedKV, Array]:
    """Runs a step up to the model's head, as the engine does. Tentative rows end in guesses."""
    run, _, every, last = _run_layers(model, kv, batch, kind, sparse_rows)
    kv, status = run.finish(tentative=tentative_rows)
    return ModelOutputs(every, last, run.records if kind.observed else {}), kv, status


def _run_layers(
    model: Model,
    kv: KV,
    batch: Batch,
    kind: StepKind,
    sparse_rows: Annotated[Array, "rows"] | None = None,
) -> tuple[Any, Array, Array, Array]:
    """Returns the unfinished step, each row's count, and the outputs of all and of last tokens."""
    size = len(batch.tokens)
    given = jnp.clip(batch.counts, 0, size + 1)
    starts = indptr(given)
    known = (batch.tokens >= 0) & (batch.tokens < kv.spec.vocab_size)
    known_before = indptr(known.astype(jnp.int32)).at[starts].get(mode="clip")
    status = check_slots(batch.slots, len(kv.lengths), batch.counts != 0)
    status = refuse(status, jnp.diff(known_before) != batch.counts, Status.BAD_BATCH)

    run: Any
    if isinstance(kv, PagedKV):
        run = PagedStep.begin(kv, batch.slots, given, status, size, kind, sparse_rows)
    else:
        run = DenseStep.begin(kv, batch.slots, given, status, size)
    # Refused rows drop out, and the others close ranks.
    row, nth, live = locate(run.counts, size)
    tokens = jnp.where(live, batch.tokens[starts[row] + nth], 0)
    if (backend := _backend(kv)) == "native":
        tokens = repeat_last(tokens, live.sum())
    with matmul_backend(backend):
        states, run = model(tokens, run)
    run.check_complete()
    states = replicated(states, kv.spec.mesh)
    (row, nth, _), bounds = locate(given, size), indptr(run.counts)
    return run, given, states[bounds[row] + nth], states[bounds[1:] - 1]
