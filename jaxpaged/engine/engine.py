"""The engine: add requests, step, and take what they gained. Ids go in, and ids come out."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Annotated, Any, Literal

import jax
import numpy as np
from jax.stages import Lowered

from jaxpaged.cache.compression.reads import Reads
from jaxpaged.cache.config import CacheConfig
from jaxpaged.cache.groups import GLOBAL
from jaxpaged.cache.past.paged import PagedPast
from jaxpaged.cache.protocols import Method, Score
from jaxpaged.cache.spec import KVSpec
from jaxpaged.cache.table.page_table import PageTable
from jaxpaged.device.memory import memory_advice
from jaxpaged.engine.compression_schedule import LAST_QUERIES, CompressionSchedule
from jaxpaged.engine.config import EngineConfig
from jaxpaged.engine.contexts import Contexts, ExportedContext
from jaxpaged.engine.edit_maker import EditMaker, Probes
from jaxpaged.engine.editor import Editor
from jaxpaged.engine.history import Edit, History, Scoring, all_reads
from jaxpaged.engine.job import Job, Row
from jaxpaged.engine.recorder import Recorder, Step
from jaxpaged.engine.request import Outcome, Request, Update
from jaxpaged.engine.runner.runner import Inputs, Runner
from jaxpaged.engine.scheduler import Scheduler
from jaxpaged.engine.scorer import Scorer, SharedScore
from jaxpaged.engine.sequence import Sequence
from jaxpaged.engine.settings import settings_in_use
from jaxpaged.engine.sizing import Sizes
from jaxpaged.engine.snapshots import SnapshotManager
from jaxpaged.engine.speculation.drafter import Drafter
from jaxpaged.engine.speculation.speculator import Speculator
from jaxpaged.engine.warmup import warmup
from jaxpaged.errors import OutOfPages
from jaxpaged.models.serving.flat_model import FlatModel
from jaxpaged.sampling.params import SamplingParams
from jaxpaged.sampling.sampler import Sampler

Role = Literal["running", "context", "cached prefix"]


@dataclasses.dataclass
class _Progress:
    """A request's state, from ``add`` until it is aborted or has nothing left in the engine."""

    group: tuple[Request, ...]
    unfinished: int  # Sequences.
    kept: dict[int, Sequence] = dataclasses.field(default_factory=dict)  # For `commit`, by sample.


class Engine:
    """Holds all of an ``LLM``'s mutable state. Only one thread may use it at a time."""

    def __init__(
        self,
        model: FlatModel,
        spec: KVSpec,
        config: EngineConfig,
        tokenizer: Any = None,
        new_drafter: Callable[[Sizes], Drafter] | None = None,
    ) -> None:
        """Takes the ``tokenizer`` only to hand it to scores that make probes.

        ``new_drafter`` makes what ``config.speculate`` names, once the pools are there.
        """
        # The pools go by the weights' size as floats, whatever form they are held in.
        self.sizes = sizes = Sizes.requested(spec, config).with_pools(model.float_bytes())
        self._sampler = Sampler(spec.vocab_size, sizes.max_len, spec.mesh)
        self._maker = EditMaker(sizes, model, tokenizer)
        self._schedule = schedule = CompressionSchedule(sizes, self._maker)
        self._runner = runner = Runner(model, sizes, schedule)
        self._cache = SnapshotManager(runner.cache, sizes)
        self._scheduler = Scheduler(self._cache, sizes, runner.shapes, schedule)
        self._scorer = Scorer(runner, self._cache, sizes)
        self._editor = Editor(self._cache, self._scorer, self._scheduler, sizes, schedule)
        self._recorder = Recorder(runner, self._sampler, self._cache, schedule)
        self._drafter = new_drafter(sizes) if new_drafter else Drafter()
        self._speculator = Speculator(
            self._drafter,
            sizes,
            runner=runner,
            cache=self._cache,
            scheduler=self._scheduler,
            schedule=schedule,
            editor=self._editor,
            recorder=self._recorder,
        )
        self.contexts = Contexts(runner, self._cache, schedule, sizes)
        self.backend, self.max_rows = runner.backend, self._scheduler.max_rows
        # Set if `step` has stopped short of a new shape, so that its caller may compile that while
        # it listens for Ctrl-C. Otherwise the next `step` compiles it.
        self.uncompiled: Lowered | None = None

        self._requests: dict[Request, _Progress] = {}
        self._arrivals = itertools.count()
        self._awaiting_draw: list[Job] = []  # Prompts that are contexts, and need no step.
        self._awaiting_fork: list[Job] = []  # Prompts whose samples have their first tokens.
        self._scheduled: list[Row] = []  # A step that is waiting for its shape.
        self._ahead: Step | None = None  # One that was launched before the last was recorded.
        self._prefill_tokens = 0

    def add(self, requests: Iterable[Request]) -> None:
        """Takes all of the requests, or raises and takes none. If one fails later, they all do."""
        group = tuple(requests)
        self.contexts.reserve(group)
        for request in group:
            self._requests[request] = _Progress(group, max(len(request.samples), 1))
            context = request.context
            sequence = Sequence(request.token_ids, request.history, request.salt, request.next_turn)
            job = Job(
                request=request,
                sequence=sequence,
                source=context,
                group=group,
                arrival=next(self._arrivals),
            )
            is_computed = context and context.can_draw and context.is_same_as(sequence)
            if context and is_computed and request.samples and not request.logit_positions:
                request.num_cached_tokens, sequence.hidden = len(request.token_ids), context.hidden
                self._awaiting_draw.append(job)
            else:
                self._scheduler.add([job])

    def step(self) -> list[Update]:
        """Does at most one pass of the model, and returns what each request gained.

        A reply gains at most one token. After right guesses, the next calls need no pass.
        """
        try:
            self._step()
        except BaseException as error:
            self._fail_step(error)
            if not isinstance(error, Exception):
                raise
        finally:
            self._abort_failed()
        updates, self._recorder.updates = self._recorder.updates, {}
        return list(updates.values())

    def stop(self, request: Request, sample: int) -> None:
        """Ends a sample at the token that the last step gave it, as a stop string does."""
        request.samples[sample].finish_reason = "stop"

    def commit(self, request: Request) -> list[Sequence]:
        """Opens or replaces the contexts of a finished request, and returns those that are new."""
        if request.outcome is Outcome.CACHE:
            return []
        sequences = [x for _, x in sorted(self._requests.pop(request).kept.items())]
        self.contexts.commit(request, sequences)
        return sequences if request.outcome is Outcome.OPEN else []

    def abort(self, requests: Iterable[Request]) -> None:
        """Frees all that the requests took, and leaves their contexts as they were."""
        known = {x: self._requests.pop(x) for x in requests if x in self._requests}
        if not known:
            return
        self._scheduler.remove(known)
        for prompt in (*self._awaiting_draw, *self._awaiting_fork):
            if prompt.request in known:
                self._cache.release(prompt.sequence)
        self._awaiting_draw = [job for job in self._awaiting_draw if job.request not in known]
        self._awaiting_fork = [job for job in self._awaiting_fork if job.request not in known]
        for request, progress in known.items():
            self.contexts.roll_back(request, progress.kept.values())
        if not self._scheduler.running:
            self._ahead = None
            self._speculator.forget_step()

    def load(self, exported: ExportedContext, name: str) -> Sequence:
        """Opens what ``contexts.export`` gave. Requests are preempted if it needs their pages."""
        self.contexts.check_room(1)
        self._fork_samples()
        for group, row in exported.rows.items():
            size, free = int(row.size), functools.partial(self._runner.cache.free_pages, group)
            if not self._scheduler.make_room(lambda size=size, free=free: free() >= size):  # type: ignore[misc]
                raise OutOfPages(
                    f"{name} needs {size:,} {group} pages, but only {free():,} are free: "
                    f"close some contexts, or raise kv_memory or num_pages{memory_advice()}"
                )
        return self.contexts.load(exported)

    def edits(
        self, token_ids: list[int], before: History, method: Method, probes: Probes = None
    ) -> list[Edit]:
        """Checks and freezes a method, for a sequence with these tokens and that history."""
        return self._maker.edits(token_ids, before, method, probes)

    def scoring(
        self, token_ids: list[int], before: History, score: Score, probes: Probes = None
    ) -> Scoring:
        """Does what ``edits`` does for a score."""
        return self._maker.scoring(token_ids, before, score, probes)

    def unobserved(self, context: Sequence, uses: Iterable[Edit | Scoring]) -> Reads:
        """Returns what a request must first observe for these, by running a context's tokens again.

        Raises ``TooLong`` if one of their probes cannot follow it.
        """
        length, uses = len(context.token_ids), list(uses)
        self._maker.check_probes_fit(length, [probe for x in uses for probe in x.probes])
        reads = all_reads(x.reads for x in uses)
        if not reads or context.has_observed(reads, reads.first_query(length), length):
            return Reads()
        return reads | LAST_QUERIES  # Which cost little, and may serve its forks.

    def edit(self, context: Sequence, edits: list[Edit], shared: SharedScore | None = None) -> None:
        """Edits a computed, observed context. Requests are preempted if it needs their pages."""
        self._fork_samples()
        try:
            self._editor.apply_to_context(context, edits, shared)
        finally:
            self._cache.offer(context)

    def scores(
        self, context: Sequence, scoring: Scoring
    ) -> Annotated[np.ndarray, "layers kv_heads tokens"]:
        """Returns ``Context.scores`` of a computed, observed context."""
        spec = self.sizes.memory.spec
        scores = np.full((*spec.model_shape, len(context.token_ids)), np.nan, np.float32)
        if context.token_ids:
            self._fork_samples()
            scored = self._scorer.score(context, scoring, self._scheduler.make_room)
            by_rank, positions = jax.device_get((scored.scores, scored.positions))
            pool, head, _ = held = np.nonzero(positions >= 0)
            scores[np.array(spec.owners(GLOBAL))[pool], head, positions[held]] = by_rank[held]
        return scores

    def num_cached(self, token_ids: list[int], salt: str | None) -> int:
        """Returns how many of a prompt's tokens the prefix cache could give it now."""
        return self._cache.find(Sequence(token_ids, salt=salt), len(token_ids) - 1, None).length

    def check_params(self, params: SamplingParams) -> SamplingParams:
        """Returns them as a ``Sample`` takes them, or raises if they do not suit the model."""
        return self._sampler.check(params)

    def prompt_history(self, token_ids: list[int], past: PagedPast | None = None) -> History:
        """Returns what the engine's own methods do to a new prompt."""
        return self._schedule.after_prompt(token_ids, past)

    @property
    def acts_after_prompt(self) -> bool:
        """Whether a method acts only after a prompt, whose own logits then do not feel it."""
        return self._schedule.acts_after_prompt

    def settings(self) -> dict[str, Any]:
        """Returns what ``LLM.settings`` shows of the engine."""
        return settings_in_use(self.sizes, self.model, self.backend, self.acts_after_prompt)

    @property
    def has_work(self) -> bool:
        jobs = (
            self._scheduler.running
            or self._scheduler.waiting
            or self._awaiting_draw
            or self._awaiting_fork
        )
        return bool(jobs or self._recorder.updates)

    @property
    def spec(self) -> KVSpec:
        """The model's, with its ``hidden_size`` if the model shows that."""
        return self._maker.spec()

    @property
    def cache_config(self) -> CacheConfig:
        """The cache's settings. Under a method, the spec has any ``hidden_size`` that it needs."""
        memory = self.sizes.memory
        return dataclasses.replace(memory, spec=self.spec) if memory.compresses else memory

    @property
    def model(self) -> FlatModel:
        return self._runner.model

    def set_model(self, model: FlatModel) -> None:
        self._runner.model = model
        self._maker.set_model(model)
        self._editor.weights_version += 1
        self.sleep()

    def sleep(self) -> None:
        """Gives back the pools. Requests and contexts keep their tokens, and recompute."""
        self._runner.cache.release()
        self._cache.reset()
        self._speculator.forget_step()
        self._drafter.sleep()
        self._scheduled, self._ahead = [], None
        self._scheduler.add(self._awaiting_draw)
        self._awaiting_draw = []
        for progress in self._requests.values():
            for sequence in progress.kept.values():
                sequence.hidden = None
        self._finish_complete_jobs()
        self._scheduler.requeue_running()

    def wake(self) -> None:
        self._runner.cache.allocate()
        self._drafter.wake()

    def recover(self) -> None:
        """Starts afresh if an error outside ``step`` has lost the pools."""
        if self._runner.cache.is_lost:
            self.sleep()

    def clear_cache(self) -> None:
        self._cache.clear()
        self._drafter.clear_cache()

    def warmup(self) -> Iterator[Lowered | None]:
        """Runs every program once. It yields often, and gives large programs to compile."""
        yield from warmup(
            self._runner,
            self._sampler,
            self._scorer,
            self._editor,
            self._schedule,
            lambda: self._cache.free_slots[-1],
            speculates=bool(self.sizes.guessing_step),
        )
        yield from self._drafter.warmup()

    def counters(self) -> dict[str, Any]:
        """Returns the free pages, the jobs under way and the totals so far, by name."""
        table, scheduler = self._runner.cache, self._scheduler
        table.flush()
        return {
            "free_pages": {group: table.free_pages(group) for group in self.sizes.num_pages},
            "prefill_tokens": self._prefill_tokens,
            "preemptions": scheduler.preemptions,
            "drafted_tokens": self._speculator.drafted_tokens,
            "accepted_tokens": self._speculator.accepted_tokens,
            "weight_bytes": self.model.nbytes + self._drafter.weight_bytes,
            "running": len(scheduler.running),
            "waiting": len(scheduler.waiting),
        }

    def inspect(self) -> tuple[PageTable, dict[int, tuple[Role, Sequence]]]:
        """Returns the page table, and what is in each slot."""

        def role(sequence: Sequence) -> Role:
            if sequence in self._cache.contexts:
                return "context"
            return "cached prefix" if sequence in self._cache.cached else "running"

        slots = {slot: (role(x), x) for slot, x in self._cache.by_slot.items()}
        return self._runner.cache.kv.table, slots

    def _step(self) -> None:
        self._fork_samples()
        if after_right_guesses := self._speculator.draw_next():
            self._recorder.record_tokens(after_right_guesses)
            return
        if self._ahead is None:
            self._finish_complete_jobs()
        if self._awaiting_draw:
            self._recorder.record_tokens(self._recorder.draw_after_contexts(self._awaiting_draw))
            self._awaiting_draw, self._awaiting_fork = [], self._awaiting_draw
        if self._recorder.updates:  # They need not wait for the model.
            return

        step, self._ahead = self._ahead or self._schedule_and_launch(), None
        if step is None:
            return
        draws = self._speculator.verify(step) if step.has_guesses else self._recorder.draw(step)
        if self._may_run_ahead_of(step) and (rows := self._scheduler.repeat(step.rows)):
            # The next step takes its tokens on the device, so it need not wait for the host.
            [(_, drawn)] = draws = list(draws)
            self._ahead = self._launch(rows, step.inputs.with_tokens(drawn.tokens))
        self._recorder.record_tokens(draws)
        self._recorder.record_rows(step)
        if self._ahead is None:
            self._apply_due_edits(step)
        if not step.has_guesses:
            self._speculator.run_trials(step.rows)
        for job in [row.job for row in step.rows if row.job.running and row.job.index is None]:
            if job.is_complete and job.request.samples:
                self._scheduler.finish(job)
                self._awaiting_fork.append(job)

    def _may_run_ahead_of(self, step: Step) -> bool:
        """Returns whether the next step can do without the host's knowing this one's tokens."""
        is_decode = step.outputs.logits is not None and not self._awaiting_fork
        return is_decode and not self._speculator.wants_guesses(step.rows)

    def _schedule_and_launch(self) -> Step | None:
        rows, self._scheduled = self._scheduled, []
        if not (rows and self._scheduler.still_holds(rows)):
            rows = self._speculator.add_guesses(self._scheduler.schedule())
        if not rows:
            running = self._scheduler.running
            if running and not any(job.is_complete for job in running):  # As a bare past is.
                request, error = self._scheduler.stuck()
                self._recorder.update_for(request).error = error
            return None
        reads = all_reads(filter(None, map(self._schedule.to_observe, rows)))
        inputs = self._runner.inputs([(row.job.sequence, row.token_ids) for row in rows], reads)
        self.uncompiled = self._runner.lower_if_new(inputs)
        if self.uncompiled is not None:
            self._scheduled = rows
            return None
        self._speculator.back_up_states(rows)
        self._runner.copy_shared_tails([row.job.sequence for row in rows])
        return self._launch(rows, inputs)

    def _launch(self, rows: list[Row], inputs: Inputs) -> Step:
        outputs = self._runner.run(inputs)
        for job, start, end, guesses in rows:
            job.sequence.num_computed = end
            is_new_token = job.index is not None and job.sequence.num_pending <= 0
            self._prefill_tokens += end - start - is_new_token - len(guesses)
        self._editor.follow_step(rows, outputs.records)
        return Step(rows, inputs, outputs)

    def _apply_due_edits(self, step: Step) -> None:
        # Lazily, since one job's edit may preempt the job of a later row.
        for _, (job, *_), places in step.live_rows():
            if not job.sequence.edit_is_due or job.is_complete:
                continue
            try:
                self._editor.apply_due(job, self._runner.hidden_at(step.outputs, places[-1]))
            except Exception as error:  # Such as a user's own function's, which is theirs alone.
                if self._runner.cache.is_lost:
                    raise
                self._recorder.update_for(job.request).error = error

    def _fork_samples(self) -> None:
        """Forks the samples of computed prompts, unless they stopped at their first token."""
        prompts, self._awaiting_fork = self._awaiting_fork, []
        for prompt in prompts:
            request, jobs = prompt.request, []
            parent = prompt.sequence if prompt.sequence.slot is not None else None
            for index, sample in enumerate(request.samples):
                if sample.finish_reason and request.outcome is Outcome.CACHE:
                    self._count_finished(request)
                    continue
                token_ids = request.token_ids + sample.token_ids
                sequence = Sequence(token_ids, request.history, request.salt, request.next_turn)
                source = parent or request.context
                job = dataclasses.replace(prompt, sequence=sequence, source=source, index=index)
                job.began = next(self._arrivals)
                jobs.append(job)
            self._scheduler.add(jobs, parent)

    def _finish_complete_jobs(self) -> None:
        for job in [job for job in self._scheduler.running if job.is_complete]:
            self._scheduler.finish(job)
            if job.will_fork_samples:  # A snapshot had all of its prompt, so it took no step.
                self._awaiting_draw.append(job)
                continue
            if job.becomes_context:
                self._requests[job.request].kept[job.index or 0] = job.sequence
            else:
                self._cache.cache_prefix(job.sequence)
            self._count_finished(job.request)

    def _count_finished(self, request: Request) -> None:
        progress = self._requests[request]
        progress.unfinished -= 1
        if not progress.unfinished:
            self._recorder.update_for(request).finished = True
            if request.outcome is Outcome.CACHE:
                del self._requests[request]

    def _fail_step(self, error: BaseException) -> None:
        """Fails the requests of a step that raised, and starts afresh, as the pools may be lost."""
        if not isinstance(error, Exception):
            error = RuntimeError(f"the engine was reset by {error!r}: start again")
        jobs = self._awaiting_draw or self._scheduler.running
        unfinished = [request for request, x in self._requests.items() if x.unfinished]
        for request in [job.request for job in jobs] or unfinished:
            self._recorder.update_for(request).error = error
        self.sleep()

    def _abort_failed(self) -> None:
        for update in list(self._recorder.updates.values()):
            if update.error and update.request in self._requests:
                self.abort(self._requests[update.request].group)
