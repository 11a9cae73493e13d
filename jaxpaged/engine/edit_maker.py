"""Turns users' methods and scores into the edits of one sequence, and checks them on the way."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, cast

import jax

from jaxpaged import validate
from jaxpaged.cache.compression.frozen import FrozenCompression, freeze_compression
from jaxpaged.cache.compression.frozen_score import FrozenScore, freeze_score
from jaxpaged.cache.compression.given import check_serves_any_sequence, given_in
from jaxpaged.cache.compression.model_inputs import collect, width_of
from jaxpaged.cache.compression.tokens import Probe
from jaxpaged.cache.config import check_compressible, check_method
from jaxpaged.cache.groups import GLOBAL
from jaxpaged.cache.limits import limits_of
from jaxpaged.cache.protocols import Compression, Method, Rewrite, Score, Step
from jaxpaged.cache.spec import KVSpec
from jaxpaged.engine.history import Edit, History, Scoring
from jaxpaged.engine.recorded_transform import RecordedTransform
from jaxpaged.engine.sizing import Sizes
from jaxpaged.errors import TooLong
from jaxpaged.models.serving.flat_model import FlatModel

# A probe is padded to a power of two and this much more, which holds a request to repeat as many.
_PROBE_MARGIN = 128

Probes = Sequence[Probe] | None  # If they are given, they replace any that a score asks for.


class EditMaker:
    """Freezes methods. It reads no state of the cache, so any thread may use it."""

    def __init__(self, sizes: Sizes, model: FlatModel, tokenizer: Any) -> None:
        self._sizes, self._memory, self._tokenizer = sizes, sizes.memory, tokenizer
        self.set_model(model)

    def set_model(self, model: FlatModel) -> None:
        self._is_built_in = model.program is None
        shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), model)
        self._width_of: Callable[[str], int] = functools.cache(functools.partial(_width_of, shapes))
        self.spec = functools.cache(self._find_spec)

    def edits(
        self, token_ids: list[int], before: History, method: Method, probes: Probes = None
    ) -> list[Edit]:
        """Returns the edits that a method makes at the end of these tokens."""
        memory = self._memory
        check_method(method, memory.spec, memory.policies, memory.sparse)
        edits: list[Edit] = []
        for step in method.steps:
            edits.append(self.edit(token_ids, before.then(*edits), step, probes=probes))
        return edits

    def edit(
        self,
        token_ids: list[int],
        before: History,
        step: Step,
        frozen: FrozenCompression | None = None,
        probes: Probes = None,
    ) -> Edit:
        """Returns one edit. A compression is traced now, unless it comes ``frozen``."""
        length, spec, page_size = len(token_ids), self._memory.spec, self._memory.page_size
        if not isinstance(step, Compression):
            return Edit(length, RecordedTransform(cast(Rewrite, step).function))
        fitted = step
        if frozen is None:
            score, probes = self.scoring(token_ids, before, step.score, probes)
            if score.probe_size:
                covered = {position for x in probes for position in range(x.start, x.end)}
                unscored = length - len(covered) - (before.past.shortened if before.past else 0)
                fitted = step.keeping_at_least(unscored, length)
                if before.past:
                    _check_room_beside_past(fitted, spec, length, unscored)
            frozen = freeze_compression(fitted, score, spec, page_size)
        limits = limits_of(fitted, spec, page_size, length)
        return Edit(
            length,
            frozen,
            method=step,
            probes=tuple(probes or ()),
            dropped=max(length - limits.room, 0),
            shortened=max(length - limits.most_kept, 0),
        )

    def scoring(
        self, token_ids: list[int], before: History, score: Score, probes: Probes = None
    ) -> Scoring:
        """Freezes a score for the most pages that a replay of these tokens can span."""
        memory, length = self._memory, len(token_ids)
        check_compressible("a score", memory.spec, memory.policies, memory.sparse)
        if given := given_in(score):
            given.check(memory.spec, length)
        if probes is None and (ask := getattr(score, "probes", None)):
            start = before.start  # A past has no tokens to make probes of.
            own = (
                self._checked(x, length - start) for x in ask(token_ids[start:], self._tokenizer)
            )
            probes = [x._replace(start=start + x.start, end=start + x.end) for x in own]
        probes = None if probes is None else tuple(self._checked(x, length) for x in probes)
        longest = max((len(x.token_ids) for x in probes or ()), default=0)
        most = -(-(length - before.shortened + longest) // memory.page_size)
        most += bool(before.shortened)  # Kept tokens may start anywhere in their first page.
        sizes = self._sizes.edit_sizes(GLOBAL)
        size = next((x for x in sizes if x >= most), sizes[-1])
        return Scoring(
            self._freeze(score, [size], None if probes is None else longest), probes or ()
        )

    def for_any_length(self, step: Compression) -> FrozenCompression:
        """Freezes a retention at every size. One with probes is only tried, at the smallest."""
        check_serves_any_sequence(step.score)
        sizes, has_probes = self._sizes.edit_sizes(GLOBAL), getattr(step.score, "probes", None)
        if has_probes:
            score = self._freeze(step.score, sizes[:1], probe=0)
        else:
            score = self._freeze(step.score, sizes)
        return freeze_compression(step, score, self._memory.spec, self._memory.page_size)

    def check_probes_fit(self, length: int, probes: Sequence[Probe]) -> None:
        longest, most = max((len(x.token_ids) for x in probes), default=0), self._sizes.max_len
        if longest and length + longest > most:
            raise TooLong(
                f"a probe of {longest:,} tokens after {length:,} would pass max_len, which is "
                f"{most:,}: shorten the probe, as a smaller chunk does, or raise max_len"
            )

    def _freeze(self, score: Score, sizes: list[int], probe: int | None = None) -> FrozenScore:
        """Traces a score for these pages and, if it is to have probes, for one of that length."""
        room = 2 ** (max((probe or 0) - _PROBE_MARGIN, _PROBE_MARGIN) - 1).bit_length()
        probe_size = 0 if probe is None else room + _PROBE_MARGIN
        frozen = freeze_score(score, self.spec(), self._memory.page_size, sizes, probe_size)
        for name in () if self._is_built_in else frozen.model_inputs:
            self._width_of(name)  # Which raises now what a step would raise later.
        return frozen

    def _find_spec(self) -> KVSpec:
        """Returns the spec with the model's ``hidden_size``, if the model shows it."""
        spec = self._memory.spec
        for name in () if spec.hidden_size else ("hidden", "output_projection"):
            with contextlib.suppress(ValueError):  # Only a score that reads it needs it.
                return dataclasses.replace(spec, hidden_size=self._width_of(name))
        return spec

    def _checked(self, probe: Probe, length: int) -> Probe:
        validate.instance("each of a score's probes", probe, Probe, "a jp.Probe")
        if not len(ids := validate.token_ids("a probe's token_ids", probe.token_ids)):
            raise ValueError("a probe is empty: give it at least one token")
        validate.in_vocabulary("a probe", ids, self._memory.spec.vocab_size)
        start = validate.integer("a probe's start", probe.start, 0, length)
        return Probe(
            ids.tolist(), start, validate.integer("a probe's end", probe.end, start, length)
        )


def _check_room_beside_past(step: Compression, spec: KVSpec, length: int, unscored: int) -> None:
    """Raises if the tokens that no probe covers, which rank first, would be all that is kept."""
    budget = step.kept_limits(spec, length).mean_kept
    if budget is not None and budget <= unscored:
        raise ValueError(
            f"{step.score} makes its probes from text, which a past lacks, so {unscored:,} tokens "
            "would stay unscored and take the whole budget: raise it above that, or pass the array "
            "from ctx.scores(score, probe=...)"
        )


def _width_of(model: FlatModel, name: str) -> int:
    return width_of(name, jax.eval_shape(lambda x: collect(x.runnable(), name), model).values())
