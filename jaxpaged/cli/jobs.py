"""What to ask the model for each record, and the asking."""

import contextlib
import dataclasses
import itertools
import queue
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from typing import Any

from jaxpaged import LLM, OutOfPages, RequestOutput, SamplingParams
from jaxpaged.cli.prompt_file import Record
from jaxpaged.interrupts import deferred_interrupt
from jaxpaged.server.protocol import GenerationRequest


@dataclasses.dataclass(frozen=True)
class Job:
    index: int
    record: Record
    prompt: Any  # Text, ids or messages.
    sampling: dict[str, Any]  # Keywords of `SamplingParams`.
    chat: dict[str, Any]  # Keywords of `LLM.chat`.

    @property
    def samples(self) -> range:
        first = self.sampling.get("first_sample", 0)
        return range(first, first + self.sampling.get("n", 1))


@contextlib.contextmanager
def blaming(record: Record) -> Iterator[None]:
    try:
        yield
    except (OutOfPages, TypeError, ValueError) as error:
        where = record.where
        raise ValueError(error if where in str(error) else f"{where}: {error}") from None


def make_job(
    index: int, record: Record, raw: bool, sampling: dict[str, Any], chat: dict[str, Any]
) -> Job:
    """The last three are the flags. A record's own settings replace them."""
    asked = record.asked
    prompt = asked.get("prompt") or asked["messages"]
    if "body" in asked:
        with blaming(record):
            body = GenerationRequest.parse(asked["body"])
            own_sampling, own_chat = body.sampling_keywords(), body.chat_keywords()
            SamplingParams(**(sampling := sampling | own_sampling))
        if variables := own_chat.get("chat_template_kwargs"):
            own_chat["chat_template_kwargs"] = chat.get("chat_template_kwargs", {}) | variables
        chat = chat | own_chat
    elif isinstance(prompt, str) and not raw:
        prompt = [{"role": "user", "content": prompt}]
    if "tools" in asked:
        if not isinstance(prompt[0], dict):
            raise ValueError(
                f'{record.where} has "tools", which need the chat template, and ids and --raw '
                "use none: give text without --raw, or rename that field"
            )
        chat = chat | {"tools": asked["tools"]}
    if raw and record.wraps_prompt:
        raise ValueError(
            f'{record.where} has a "system" or a "history", which needs the chat template: '
            "leave out --raw, or rename that field"
        )
    return Job(index, record, prompt, sampling, chat)


def check(llm: LLM, jobs: Iterable[Job]) -> None:
    for job in jobs:
        with blaming(job.record):
            llm.check(job.prompt, llm.default_params(**job.sampling), **job.chat)


def prompt_length(llm: LLM, job: Job) -> int:
    """In tokens, whether or not it fits."""
    with blaming(job.record):
        is_ids = isinstance(job.prompt[0], int)
        return len(job.prompt if is_ids else llm.encode(job.prompt, **job.chat))


def answer(
    llm: LLM, jobs: Iterable[Job], ahead: int, take: Callable[[Job, RequestOutput], None]
) -> None:
    """Gives each result to ``take``, even if Ctrl-C or another job's error comes first.

    ``generate_each`` will not do, since each job has its own chat keywords.
    """
    waiting = iter(jobs)
    running: dict[Future[RequestOutput], Job] = {}
    done: queue.SimpleQueue[Future[RequestOutput]] = queue.SimpleQueue()
    try:
        while True:
            for job in itertools.islice(waiting, ahead - len(running)):
                params = llm.default_params(**job.sampling)
                with deferred_interrupt():
                    running[future := llm.submit(job.prompt, params, **job.chat)] = job
                    future.add_done_callback(done.put)
            if not running:
                return
            future = done.get()
            with deferred_interrupt(), blaming(running[future].record):
                take(running.pop(future), future.result())
    finally:
        with deferred_interrupt():
            for future in [x for x in running if not x.cancel() and x.exception() is None]:
                take(running[future], future.result())
