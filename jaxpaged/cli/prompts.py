"""Turns records into requests, runs them in order, and makes an output line of each reply."""

import collections
import contextlib
import dataclasses
import itertools
import queue
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from typing import Any

from jaxpaged import LLM, OutOfPages, RequestOutput, SamplingParams
from jaxpaged.cli.prompt_file import Record
from jaxpaged.cli.run_settings import RunSettings
from jaxpaged.interrupts import deferred_interrupt
from jaxpaged.server.protocol import GenerationRequest
from jaxpaged.workers.pool import Item, WorkerLost, Workers

_CHECKED_AT_ONCE = 64


@dataclasses.dataclass(frozen=True)
class Request:
    """One record of the input, with all that the model is to be given for it."""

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
def record_errors(record: Record) -> Iterator[None]:
    """Puts a record's file and line at the start of an error's message."""
    try:
        yield
    except (OutOfPages, TypeError, ValueError) as error:
        where = record.where
        raise ValueError(error if where in str(error) else f"{where}: {error}") from None


def make_request(
    index: int, record: Record, raw: bool, sampling: dict[str, Any], chat: dict[str, Any]
) -> Request:
    """Returns a record's request. The last three arguments are flags, which it may override."""
    asked = record.asked
    prompt = asked.get("prompt") or asked["messages"]
    if "body" in asked:
        with record_errors(record):
            body = GenerationRequest.parse(asked["body"])
            sampling, own_chat = sampling | body.sampling_keywords(), body.chat_keywords()
            SamplingParams(**sampling)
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
    return Request(index=index, record=record, prompt=prompt, sampling=sampling, chat=chat)


def batches(items: Iterable[Item], size: int) -> Iterator[list[Item]]:
    left = iter(items)
    while batch := list(itertools.islice(left, size)):
        yield batch


def prompt_lengths(
    workers: Workers[LLM], requests: Iterable[tuple[Request, bool]]
) -> Iterator[tuple[Request, int]]:
    """Yields each request with its count of tokens. Raises if one that is marked to run cannot."""
    for batch, lengths in workers.map(_checked_lengths, batches(requests, _CHECKED_AT_ONCE)):
        if isinstance(lengths, WorkerLost):
            raise lengths
        yield from zip((request for request, _ in batch), lengths, strict=True)


def _checked_lengths(llm: LLM, batch: list[tuple[Request, bool]]) -> list[int]:
    lengths = []
    for request, is_to_run in batch:
        ids = request.prompt
        with record_errors(request.record):
            if is_to_run:
                ids = llm.check(ids, llm.default_params(**request.sampling), **request.chat)
            elif not isinstance(ids[0], int):  # Unlike `check`, `encode` takes any length.
                ids = llm.encode(ids, **request.chat)
        lengths.append(len(ids))
    return lengths


def run_in_order(
    llm: LLM,
    requests: Iterator[Request],
    write: Callable[[Request, RequestOutput], None],
    on_finish: Callable[[], object],
) -> None:
    """Passes results to ``write`` in order. After Ctrl-C or an error, the finished ones follow.

    It cannot use ``generate_each``, since each request has its own chat keywords.
    """
    unwritten: collections.deque[tuple[Request, Future]] = collections.deque()
    finished: queue.SimpleQueue[Future] = queue.SimpleQueue()
    running, most = 0, 2 * llm.settings["max_seqs"]
    try:
        while True:
            for request in itertools.islice(requests, most - running):
                params = llm.default_params(**request.sampling)
                with deferred_interrupt():
                    future = llm.submit(request.prompt, params, **request.chat)
                    future.add_done_callback(finished.put)
                    unwritten.append((request, future))
                running += 1
            if not running:
                return
            finished.get()
            running -= 1
            on_finish()
            while unwritten and unwritten[0][1].done():
                with deferred_interrupt(), record_errors(unwritten[0][0].record):
                    request, future = unwritten.popleft()
                    write(request, future.result())
    finally:
        with deferred_interrupt():
            for request, future in [(x, y) for x, y in unwritten if not y.cancel()]:
                if future.exception() is None:
                    write(request, future.result())


def output_lines(request: Request, result: RequestOutput, run: RunSettings | None) -> Iterator[Any]:
    """Yields the output's line for each sample."""
    record, prompt_length = request.record, len(result.prompt_token_ids)
    for sample, reply in zip(request.samples, result.outputs, strict=True):
        line = {"index": request.index, "sample": sample, **record.asked}
        line |= {name: getattr(reply, name) for name in ("text", "token_ids", "finish_reason")}
        if reply.top_logprobs is not None:
            line |= {"logprobs": reply.logprobs, "top_logprobs": reply.top_logprobs}
        is_more_than_text = request.chat.get("tools") or "reasoning" in (reply.message or {})
        optional = {
            "prompt_logprobs": result.prompt_logprobs,
            "message": is_more_than_text and reply.message,
            "reference": record.reference,
            "extra": record.extra,
            "settings": run and run.for_length(prompt_length + len(reply.token_ids)),
        }
        yield line | {name: value for name, value in optional.items() if value}
