"""Runs a sweep, in this process or on other workers."""

import contextlib
import os
from collections.abc import Callable, Iterable
from pathlib import Path

from tqdm import tqdm

from jaxpaged.api.llm import LLM
from jaxpaged.progress import Progress
from jaxpaged.sweeps.answering import Answerer, Line
from jaxpaged.sweeps.folder import Folder
from jaxpaged.sweeps.model_facts import ModelFacts
from jaxpaged.sweeps.plan import LineKey, Plan
from jaxpaged.sweeps.results import SweepResult, save_reports
from jaxpaged.sweeps.sources import Rows
from jaxpaged.sweeps.variants import Keep, KvDtypes, Methods, variants_of
from jaxpaged.workers.pool import InProcess, WorkerLost, Workers


def sweep(
    llm: LLM,
    methods: Methods,
    keeps: Keep | Iterable[Keep],
    rows: Rows,
    *,
    kv_dtypes: KvDtypes = (),
    see_question: bool = False,
    output: str | os.PathLike[str] | None = None,
) -> SweepResult:
    """Scores each method at each ``keep`` on some rows, beside the full cache and against bytes.

    Args:
        llm: The model. It must keep its full cache by itself.
        methods: A list, or a dict by name. Each is a function from ``keep`` to a method, or a text
            such as ``"TopTokens(keep, SnapKV())"``. One that takes no ``keep`` runs once.
        keeps: Shares of the context, or any other numbers that the methods take.
        rows: A ``TaskRows``, a file, a dataset on the hub, or any iterable of dicts with
            ``context``, ``question``, ``answer_prefix``, ``answer``, ``task`` and
            ``max_new_tokens``.
        kv_dtypes: Formats of the pools, such as ``["int8", "int4"]``. The full cache and every
            method run in each of them too, beside that of ``llm``.
        see_question: Compresses with all of the question but its last token. By default a method
            sees the context alone.
        output: A folder for the results, from which the same call goes on after an interruption.
    """
    facts, variants = ModelFacts.of(llm), variants_of(methods, keeps, kv_dtypes)
    with (
        Plan(facts, variants, rows, see_question) as plan,
        contextlib.closing(Answerer(llm, variants, see_question)) as answerer,
    ):
        folder = None if output is None else Path(output).expanduser()
        result = run(plan, InProcess(lambda: answerer), folder, model := llm.settings["model"])
        return SweepResult(result.lines, _title(plan, model))  # It outlives the folder's lines.


def run(
    plan: Plan, workers: Workers[Answerer], path: Path | None, model: str | None
) -> SweepResult:
    """Runs what a folder does not have yet. The workers load the model only once it is needed."""
    title = _title(plan, model)
    if path is None:
        lines: list[Line] = []
        _answer(plan, workers, set(), lines.extend)
        return SweepResult(sorted(lines, key=plan.place), title)
    folder = Folder(path, plan)
    with folder.opened():
        with folder.begin(workers.agreed(Answerer.settings)) as write:
            _answer(plan, workers, folder.done, write)
        save_reports(result := SweepResult(folder, title), path)
    return result


def _answer(
    plan: Plan,
    workers: Workers[Answerer],
    done: set[LineKey],
    write: Callable[[list[Line]], None],
) -> None:
    is_quiet = plan.facts.config.progress is False
    with (
        Progress(False).showing(),  # One bar stands for all the calls within.
        tqdm(total=len(plan), initial=len(done), unit="answer", disable=is_quiet) as bar,
    ):

        def record(lines: list[Line]) -> None:
            write(lines)
            bar.update(len(lines))

        for lines in plan.lines_too_long(done):
            record(lines)
        if isinstance(workers, InProcess):  # Then an interruption loses no finished line.
            for job in plan.jobs(done):
                with contextlib.closing(workers.state().lines(job)) as each:
                    for line in each:
                        record([line])
            return
        for job, outcome in workers.map(Answerer.answer, plan.jobs(done)):
            if isinstance(outcome, WorkerLost):
                outcome = plan.failed(job.trials, str(outcome))
            record(outcome)


def _title(plan: Plan, model: str | None) -> str:
    parts = [Path(model).name] if model else []
    parts += [f"{plan.settings['length']:,} tokens"] if "length" in plan.settings else []
    parts += [f"{len(plan.contexts.digests):,} rows"]
    parts += ["question seen" if plan.see_question else "question hidden"]
    return f"{', '.join(parts)}; bars are one standard error"
