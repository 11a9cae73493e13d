"""Answers the questions about one context under each variant, with the work that they can share."""

import collections
import contextlib
from collections.abc import Generator, Hashable, Iterable, Iterator
from typing import Any, NamedTuple

from jaxpaged.api.context import Context
from jaxpaged.api.llm import LLM, client_of, on_same_weights
from jaxpaged.api.outputs import CompletionOutput
from jaxpaged.api.trunk import Trunk
from jaxpaged.cache.backend import choose_backend
from jaxpaged.cache.groups import GLOBAL
from jaxpaged.errors import OutOfPages
from jaxpaged.sampling.params import SamplingParams
from jaxpaged.sweeps import loss
from jaxpaged.sweeps.questions import Question
from jaxpaged.sweeps.variants import FULL_CACHE, Variant, described
from jaxpaged.warning import warn

Line = dict[str, Any]  # Of `results.jsonl`.
_Odds = dict[tuple[str, int], list[loss.Logits]]  # By task and row.


class Trial(NamedTuple):
    """One question under one variant, which gives one line of the results."""

    question: Question
    variant: int  # Its place in the sweep's list, so that a user's code is sent only once.


class Job(NamedTuple):
    """The trials of one context that run on one engine. A worker is dealt a whole job."""

    context_ids: list[int]
    trials: list[Trial]


def line_of(question: Question, variant: Variant, **outcome: Any) -> Line:
    line = {"task": question.task, "row": question.row, "method": variant.name}
    line |= {"keep": variant.keep, "score": None, "nbytes": None, "prediction": None}
    return line | outcome | {"row_digest": question.digest}


class Answerer:
    """Runs jobs on an ``LLM``. A failure becomes a line with an ``error``, and stops no other."""

    def __init__(self, llm: LLM, variants: list[Variant], see_question: bool) -> None:
        self._llm, self._variants, self._see_question = llm, variants, see_question
        self._own_engine: tuple[Hashable, LLM] | None = None
        sizes = client_of(llm).inputs.engine.sizes
        # Now, and not after all the trials that come before that format's.
        for pool_format in {x.pool_format for x in variants if x.pool_format}:
            choose_backend(
                sizes.config.backend, sizes.memory.spec, sizes.memory.page_size, pool_format
            )

    def settings(self) -> dict[str, Any]:
        """Returns those of the ``LLM`` that decide the predictions or the bytes."""
        settings = self._llm.settings
        return self._llm.identity | {x: settings[x] for x in ("page_size", "retention", "devices")}

    def lines(self, job: Job) -> Generator[Line, None, None]:
        """Yields a line for each trial, as they finish."""
        left = {_key(trial): trial for trial in job.trials}
        try:
            llm = self._engine_for(self._variants[job.trials[0].variant])
            run = _JobRun(llm, self._llm, self._variants, self._see_question, job)
            with contextlib.closing(run):
                for trial, outcome in run.outcomes():
                    yield self._line(left.pop(_key(trial)), **outcome)
        except Exception as error:  # As when a method's own engine cannot be made.
            yield from (self._line(trial, error=described(error)) for trial in left.values())

    def answer(self, job: Job) -> list[Line]:
        return list(self.lines(job))

    def close(self) -> None:
        if self._own_engine:
            self._own_engine[1].close()
        self._own_engine = None

    def _line(self, trial: Trial, **outcome: Any) -> Line:
        return line_of(trial.question, self._variants[trial.variant], **outcome)

    def _engine_for(self, variant: Variant) -> LLM:
        """Another format, or a method that acts as a sequence grows, needs another engine."""
        if variant.engine is None:
            return self._llm
        if not self._own_engine or self._own_engine[0] != variant.engine:
            self.close()
            self._own_engine = variant.engine, on_same_weights(self._llm, **variant.engine_settings)
        return self._own_engine[1]


class _JobRun:
    """Runs one job on one engine. Losses are compared with the full cache, on ``baseline``."""

    def __init__(
        self, llm: LLM, baseline: LLM, variants: list[Variant], see_question: bool, job: Job
    ) -> None:
        self._llm, self._variants, self._see_question, self._job = llm, variants, see_question, job
        self._baseline = baseline
        self._full_context: Context | None = None  # Opened only if the two engines differ.

    def close(self) -> None:
        if self._full_context is not None:
            self._full_context.close()

    def outcomes(self) -> Iterator[tuple[Trial, Line]]:
        left = {_key(trial): trial for trial in self._job.trials}
        for trial, outcome in self._shared():
            yield left.pop(_key(trial)), outcome
        for trial in left.values():
            yield trial, self._alone(trial)

    def _shared(self) -> Iterator[tuple[Trial, Line]]:
        """Runs the trials on forks of the context, which is computed once.

        It leaves out those whose trunk fails, since the fault may be one method's or question's.
        """
        context_ids, trials = self._job
        groups = collections.defaultdict(list)
        for trial in sorted(trials, key=lambda x: x.variant):
            groups[tuple(self._split(trial)[0])].append(trial)
        with contextlib.suppress(Exception), contextlib.ExitStack() as stack:
            start, most = None, self._llm.settings["max_seqs"]
            # An engine's own method acts at a prompt's end, so there a question cannot be added.
            if len(groups) > 1 and not self._variants[trials[0].variant].acts_while_growing:
                start = self._trunk(context_ids, trials, None)
                stack.enter_context(start.context)
            for seen, group in groups.items():
                with (
                    contextlib.suppress(Exception),
                    (trunk := self._trunk([*context_ids, *seen], group, start)).context,
                ):
                    for first in range(0, len(group), most):
                        yield from self._together(trunk, group[first : first + most])

    def _split(self, trial: Trial) -> tuple[list[int], list[int]]:
        """Returns the question's tokens that the method sees, and those that follow it."""
        token_ids, cut = trial.question.token_ids, -1 if self._see_question else 0
        return token_ids[:cut], token_ids[cut:]

    def _trunk(self, token_ids: list[int], trials: list[Trial], start: Trunk | None) -> Trunk:
        edits = (self._variants[index].edit for index in {x.variant for x in trials})
        return Trunk(self._llm, token_ids, [x for x in edits if x], start)

    def _together(self, trunk: Trunk, trials: list[Trial]) -> list[tuple[Trial, Line]]:
        """Runs trials as one batch. If that fails it runs each half, down to the trial at fault.

        One that finds no room beside the trunk, even by itself, is left out.
        """
        try:
            with contextlib.ExitStack() as stack:
                forks, compressed, full = [], {}, self._full_odds(trials, trunk)
                for trial in trials:
                    if trial.variant not in compressed:
                        compressed[trial.variant] = stack.enter_context(trunk.context.fork())
                        self._compress(trunk, compressed[trial.variant], trial)
                    forks.append(stack.enter_context(compressed[trial.variant].fork()))
                return list(zip(trials, self._reply(forks, trials, full), strict=True))
        except Exception as error:
            if len(trials) == 1:
                is_cramped = isinstance(error, OutOfPages)
                return [] if is_cramped else [(trials[0], {"error": described(error)})]
        half = len(trials) // 2
        return self._together(trunk, trials[:half]) + self._together(trunk, trials[half:])

    def _alone(self, trial: Trial) -> Line:
        """Runs a trial on a context of its own, which is compressed where it lies."""
        try:
            full = self._full_odds([trial], None)
            trunk = self._trunk(self._job.context_ids + self._split(trial)[0], [trial], None)
            with trunk.context:
                self._compress(trunk, trunk.context, trial)
                [outcome] = self._reply([trunk.context], [trial], full)
        except Exception as error:
            return {"error": described(error)}
        warn(
            "some contexts are computed again for each trial, as a method failed on them or the "
            "pools have no room for a copy beside them: see the errors, or raise kv_memory"
        )
        return outcome

    def _compress(self, trunk: Trunk, context: Context, trial: Trial) -> None:
        if method := self._variants[trial.variant].edit:
            trunk.compress(context, method)

    def _full_odds(self, trials: list[Trial], trunk: Trunk | None) -> _Odds:
        """Returns what the full cache predicts of each answer that is scored by its loss."""
        odds = {}
        for key, question in {_key(x)[:2]: x.question for x in trials}.items():
            if not question.target_ids:
                continue
            try:
                with self._open_full_cache(trunk) as context:
                    asked = (self._job.context_ids + question.token_ids)[len(context) :]
                    odds[key] = list(loss.predictions(context, asked, question.target_ids))
            except Exception as error:
                if trunk is not None and self._llm is self._baseline:
                    raise  # There may be room once the trial runs alone.
                warn(f"some losses have no KL, as the full cache failed with {described(error)}")
        return odds

    def _open_full_cache(self, trunk: Trunk | None) -> Context:
        """Returns the job's context on the baseline, from a fork wherever one is at hand."""
        if self._llm is self._baseline:
            return trunk.context.fork() if trunk else self._llm.context(self._job.context_ids)
        if self._full_context is None:
            self._full_context = self._baseline.context(self._job.context_ids)
        return self._full_context.fork()

    def _reply(self, contexts: list[Context], trials: list[Trial], full: _Odds) -> list[Line]:
        """Asks each context its question, and grades the replies, which decode in one batch."""
        llm, questions = self._llm, [trial.question for trial in trials]
        outcomes: list[Line] = [{"nbytes": self._nbytes(context)} for context in contexts]
        for context, trial, outcome in zip(contexts, trials, outcomes, strict=True):
            if answer := trial.question.target_ids:
                wanted = full.get(_key(trial)[:2])
                if wanted is not None and self._variants[trial.variant].name == FULL_CACHE:
                    got: Iterable[loss.Logits] = wanted
                else:
                    got = loss.predictions(context, self._split(trial)[1], answer)
                outcome |= loss.outcome(got, wanted, answer)
        if asked := [i for i, x in enumerate(questions) if not x.target_ids]:
            llm.extend([contexts[i] for i in asked], [self._split(trials[i])[1] for i in asked])
            greedy = [
                SamplingParams(temperature=0, max_tokens=questions[i].max_new_tokens) for i in asked
            ]
            results = llm.generate([contexts[i] for i in asked], greedy)
            for i, result in zip(asked, results, strict=True):
                outcomes[i] |= self._graded(questions[i], result.outputs[0])
        return outcomes

    def _nbytes(self, context: Context) -> int:
        """Returns those of its pages, and of the summaries that sparse attention keeps of them."""
        memory = client_of(self._llm).inputs.engine.sizes.memory
        summaries = context.pages[GLOBAL] * memory.method_bytes_per_page if memory.sparse else 0
        return context.nbytes + summaries

    def _graded(self, question: Question, reply: CompletionOutput) -> Line:
        if reply.finish_reason == "length" and len(reply.token_ids) < question.max_new_tokens:
            raise OutOfPages("the pools cut this reply short: raise kv_memory or num_pages")
        assert self._llm.tokenizer is not None
        prediction = self._llm.tokenizer.decode(reply.token_ids)
        return {"score": question.grade(prediction), "prediction": prediction}


def _key(trial: Trial) -> tuple[str, int, int]:
    return trial.question.task, trial.question.row, trial.variant
