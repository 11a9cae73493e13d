"""Scores a sequence between steps, and runs the probes that its score asks for."""

from collections.abc import Callable

import jax
import numpy as np
from jax import Array

from jaxpaged.cache.compression import observation, scoring
from jaxpaged.cache.compression.frozen_score import FrozenScore
from jaxpaged.cache.compression.model_inputs import collect
from jaxpaged.cache.compression.observation import Observation
from jaxpaged.cache.compression.passing import AttentionRecord, NewTokens
from jaxpaged.cache.compression.reads import Reads
from jaxpaged.cache.compression.scoring import Scored, Span, score_tokens
from jaxpaged.cache.compression.tokens import Probe
from jaxpaged.cache.groups import GLOBAL
from jaxpaged.device.memory import memory_advice
from jaxpaged.engine.cache_manager import CacheManager
from jaxpaged.engine.history import Scoring, rounded_up
from jaxpaged.engine.runner.runner import Runner
from jaxpaged.engine.sequence import Sequence
from jaxpaged.engine.sizing import Sizes
from jaxpaged.errors import OutOfPages, TooLong
from jaxpaged.models.serving.flat_model import FlatModel

# Frees pages until its argument says that there are enough, and returns whether it got there.
MakeRoom = Callable[[Callable[[], bool]], bool]


class SharedScore:
    """Holds one score of one sequence from its first use on, for all its unedited forks."""

    scored: Scored | None = None


class Scorer:
    """Records what scores read, and computes them. It leaves every sequence's pages as they are."""

    def __init__(self, runner: Runner, cache: CacheManager, sizes: Sizes) -> None:
        self._runner, self._device, self._cache, self._sizes = runner, runner.cache, cache, sizes

    def observe(
        self,
        sequence: Sequence,
        reads: Reads,
        records: dict[int, AttentionRecord],
        first: int,
        count: int,
    ) -> Observation:
        """Returns its observation with ``count`` more tokens, from a step's ``first`` on."""
        kv, seen = self._device.kv, sequence.observation
        if seen is None or not seen.covers(reads):
            seen = observation.empty_observation(kv, reads)
        # One token at a time, the bits of a sum do not depend on where the chunks end.
        singly = count == 1 or self._sizes.config.deterministic
        at_once = 1 if singly else len(next(iter(records.values())).queries)
        assert sequence.slot is not None
        new = NewTokens(slot=sequence.slot, step=records, first=first, count=count, at_once=at_once)
        return observation.observe(kv, seen, reads.recorders, new)

    def score(self, sequence: Sequence, how: Scoring, make_room: MakeRoom) -> Scored:
        """Scores the tokens that a sequence holds. Its observation must be up to date."""
        (score, probes), slot = how, sequence.slot
        assert slot is not None
        pages = self._device.spans(slot)[GLOBAL]
        if not score.probe_size:
            return self.score_slot(slot, score, pages, sequence.observation)
        [size] = score.programs
        scored = scoring.all_highest(self._device.kv, slot, size)
        for probe in probes:
            self._check_fits(sequence, probe, size - pages)
            fork = Sequence([*sequence.token_ids[: sequence.num_computed], *probe.token_ids])
            try:
                fork_slot = self._cache.allocate(fork, sequence, sequence.num_computed)
                self._run_probe(fork, score, make_room)
                span = Span(sequence.num_computed, probe.start, probe.end)
                own = self.score_slot(fork_slot, score, size, fork.observation, span)
                scored = scoring.with_part(scored, own, span)
            finally:
                self._cache.release(fork)
        return scored

    def score_slot(
        self,
        slot: int,
        score: FrozenScore,
        pages: int,
        seen: Observation | None,
        span: Span = Span(),  # noqa: B008 (immutable)
    ) -> Scored:
        projections = jax.tree_util.Partial(_projections, self._runner.model)
        return score_tokens(self._device.kv, slot, score, pages, seen, projections, span)

    def _check_fits(self, sequence: Sequence, probe: Probe, spare_pages: int) -> None:
        memory, length, count = self._sizes.memory, sequence.num_computed, len(probe.token_ids)
        is_bounded = memory.max_pages(GLOBAL) is not None
        if length + count > self._sizes.max_len or (
            is_bounded and count > spare_pages * memory.page_size
        ):
            raise TooLong(
                f"a probe of {count:,} tokens after {length:,} would pass max_len, or the most "
                "that this LLM's retention lets a sequence hold: shorten the probe"
            )

    def _run_probe(self, fork: Sequence, score: FrozenScore, make_room: MakeRoom) -> None:
        """Computes a fork's pending tokens, and observes them alone. Its notes carry on."""
        runner, reads = self._runner, rounded_up(score.reads)
        seen = observation.empty_observation(self._device.kv, reads, score.width)
        for key in [x.key for x in score.context_reads.recorders]:
            assert fork.observation is not None
            seen.records[key] = seen.records[key]._replace(
                notes=fork.observation.records[key].notes
            )
        fork.observation = seen
        while fork.num_pending:
            count = self._next_chunk(fork, make_room)
            inputs = runner.inputs([(fork, fork.pending_ids(count))], reads)
            runner.lower_if_new(inputs)  # Which checks that the model is unchanged.
            runner.copy_shared_tails([fork])
            outputs = runner.run(inputs)
            if np.asarray(outputs.status)[0]:
                raise RuntimeError("the cache refused a probe that its counts had allowed")
            fork.num_computed += count
            if reads:
                fork.observation = self.observe(fork, reads, outputs.records, 0, count)

    def _next_chunk(self, fork: Sequence, make_room: MakeRoom) -> int:
        """Makes room for some of a fork's pending tokens, and returns how many."""
        sizes, start = self._sizes, fork.num_computed

        def room() -> int:
            return self._cache.room(fork, dict.fromkeys(sizes.num_pages, 0))

        to_intervals = (each - start % each for each in sizes.memory.intervals)
        wanted = min(fork.num_pending, sizes.chunk_size, sizes.longest_step, *to_intervals)
        # A smaller step is better than an empty cache, up to a point.
        make_room(lambda: room() >= min(wanted, sizes.quarter_of_pools))
        if not room():
            raise OutOfPages(
                f"the score runs a probe after the sequence, which needs pages for "
                f"{fork.num_pending:,} more tokens, and none is free: shorten the probe, as a "
                f"smaller chunk= does, or raise kv_memory or num_pages{memory_advice()}"
            )
        return min(wanted, room())


def _projections(model: FlatModel) -> dict[int, Array]:
    return collect(model.runnable(), "output_projection")
