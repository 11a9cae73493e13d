"""Scores continuations of prompts, and long texts in windows."""

import contextlib
import dataclasses
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from jaxpaged import validate
from jaxpaged.api.client import Client, Handle
from jaxpaged.api.inputs import check_edits_apply, names
from jaxpaged.api.outputs import Likelihood
from jaxpaged.engine import History, Outcome, Request, Sequence
from jaxpaged.sampling.state import Token

_CHUNKS_AT_ONCE = 2  # Of shared prompts. A later wave finds their common start in the cache.
_WINDOWS_AT_ONCE = 8


@dataclasses.dataclass
class _Prompt:
    """A prompt that several pairs may share. All but its last token can be computed once."""

    token_ids: list[int]
    history: History
    continuations: dict[int, list[int]] = dataclasses.field(default_factory=dict)  # By pair.


def loglikelihood(client: Client, prompts: list[Any], continuations: list[Any]) -> list[Likelihood]:
    """Scores pairs, whose prompts are text, ids or handles. It checks all of them first."""
    inputs = client.inputs
    plain: dict[tuple[int, ...], _Prompt] = {}
    of_contexts: dict[Handle, dict[int, list[int]]] = {}
    with client.editing(dict.fromkeys(x for x in prompts if isinstance(x, Handle))):
        for index, what in enumerate(names("prompt", len(prompts))):
            prompt = prompts[index]
            context = prompt.sequence if isinstance(prompt, Handle) else None
            ids = inputs.ids(what, context or prompt)
            following = inputs.continuation(what, continuations[index], len(ids), context)
            if context:
                _check_first_token(what, context, following)
                of_contexts.setdefault(prompt, {})[index] = following
            else:
                if (key := tuple(ids)) not in plain:
                    plain[key] = _Prompt(ids, inputs.history_to_evaluate(ids))
                plain[key].continuations[index] = following
        results = _after_contexts(client, of_contexts)
    for wave in _waves(client, [plain[key] for key in sorted(plain)]):
        results |= _after_prompts(client, wave)
    return [results[index] for index in range(len(prompts))]


def perplexity(client: Client, text: Any, window: int | None, stride: int | None) -> float:
    inputs = client.inputs
    inputs.check_policy_applies("a text's perplexity")
    if isinstance(text, Handle):
        if window is not None or stride is not None:
            raise ValueError("a context is scored whole: leave out window and stride")
        requests = iter([_whole_context(text.sequence)])
    else:
        longest = inputs.sizes.longest
        window = longest if window is None else validate.integer("window", window, 2, longest)
        stride = max(window // 2, 1) if stride is None else stride
        requests = _windows(
            *inputs.long_text(text), window, validate.integer("stride", stride, 1, window)
        )
    total, count = 0.0, 0
    while batch := [x for _, x in zip(range(_WINDOWS_AT_ONCE), requests, strict=False)]:
        for processor, _ in client.run(batch):
            total += math.fsum(score.logprob for score in processor.scores)
            count += len(processor.scores)
    return float(np.exp(-total / count))


def _scoring(token_ids: list[int], first: int, **options: Any) -> Request:
    """Returns a request to score the tokens from ``first`` on. The last is only a target."""
    return Request(
        token_ids=token_ids[:-1],
        last_target=token_ids[-1],
        logit_positions=range(first - 1, len(token_ids) - 1),
        scored=True,
        **options,
    )


def _windows(ids: list[int], bos: list[int], window: int, stride: int) -> Iterator[Request]:
    """Yields a request for each window, which opens with ``bos`` and scores its new tokens."""
    scored = 1
    for start in range(0, len(ids), stride):
        # With no overlap, the next window's first token has only this one to follow.
        end = min(start + max(window, stride + 1), len(ids))
        yield _scoring(bos + ids[start + len(bos) : end], scored - start)
        if (scored := end) == len(ids):
            return


def _whole_context(context: Sequence) -> Request:
    length, start = len(context.token_ids), context.history.start
    if length - start < 2:
        raise ValueError("a perplexity needs two tokens or more")
    check_edits_apply(context, "its perplexity")
    return _scoring(context.token_ids, start + 1, history=context.history.until(length - 2))


def _check_first_token(what: str, context: Sequence, following: list[int]) -> None:
    history, length = context.history, len(context.token_ids)
    changes = {history.dense_length, *(edit.length for edit in history.edits)}
    if len(following) == 1 and length in changes:
        raise ValueError(
            f"{what} is a context whose logits come from before its edit or policy acted, so one "
            "token's score would be the baseline's: extend it by the prompt's last token first"
        )


def _after_contexts(
    client: Client, pairs: dict[Handle, dict[int, list[int]]]
) -> dict[int, Likelihood]:
    """Scores continuations of contexts, each one's first token by the context's own logits."""
    scores: dict[int, list[Token]] = {}
    requests = {}
    for handle, continuations in pairs.items():
        with client.computed(handle, to_draw=True) as (engine, context):
            logits = engine.contexts.logits(context).astype(np.float64)
        logprobs = logits - np.logaddexp.reduce(logits)
        likeliest = {int(logits.argmax()): float(logprobs.max())}
        for index, ids in continuations.items():
            scores[index] = [Token(ids[0], float(logprobs[ids[0]]), likeliest)]
            if len(ids) > 1:
                options: Any = {"context": context, "history": context.history, "top_scores": 1}
                requests[index] = _scoring(
                    context.token_ids + ids, len(context.token_ids) + 1, **options
                )
    for index, (processor, _) in zip(requests, client.run(requests.values()), strict=True):
        scores[index] += processor.scores
    return {index: _likelihood(tokens) for index, tokens in scores.items()}


def _waves(client: Client, prompts: list[_Prompt]) -> Iterator[list[_Prompt]]:
    """Splits prompts into waves whose shared prompts can all be held open at once."""
    sizes = client.inputs.sizes
    most_tokens = min(_CHUNKS_AT_ONCE * sizes.chunk_size, sizes.longest // 2)
    wave: list[_Prompt] = []
    tokens = 0
    for prompt in prompts:
        held = len(prompt.token_ids) + sizes.memory.page_size
        if wave and (tokens + held > most_tokens or len(wave) == sizes.max_seqs):
            yield wave
            wave, tokens = [], 0
        wave.append(prompt)
        tokens += held
    if wave:
        yield wave


def _after_prompts(client: Client, wave: list[_Prompt]) -> dict[int, Likelihood]:
    with _computed_once(client, wave) as parents:
        requests = {
            index: _scoring(
                prompt.token_ids + ids,
                len(prompt.token_ids),
                context=parent,
                history=prompt.history,
                top_scores=1,
            )
            for prompt, parent in zip(wave, parents, strict=True)
            for index, ids in prompt.continuations.items()
        }
        results = client.run(requests.values())
    return {i: _likelihood(x.scores) for i, (x, _) in zip(requests, results, strict=True)}


@contextlib.contextmanager
def _computed_once(client: Client, wave: list[_Prompt]) -> Iterator[list[Sequence | None]]:
    """Opens a context to fork for each prompt that pairs share, where there is room to hold one."""
    sizes = client.inputs.sizes

    def is_worth_holding(prompt: _Prompt) -> bool:
        longest = len(prompt.token_ids) + max(map(len, prompt.continuations.values()))
        has_room = longest + sizes.memory.page_size <= sizes.memory.capacity(sizes.num_pages)
        return len(prompt.continuations) > 1 and len(prompt.token_ids) > 1 and has_room

    with client.loop.paused() as engine:
        room = engine.contexts.room
    shared = [index for index, prompt in enumerate(wave) if is_worth_holding(prompt)][:room]
    opened = client.run(
        Request(token_ids=wave[i].token_ids[:-1], history=wave[i].history, outcome=Outcome.OPEN)
        for i in shared
    )
    handles = {index: handle for index, (_, [handle]) in zip(shared, opened, strict=True)}
    try:
        yield [handles[i].sequence if i in handles else None for i in range(len(wave))]
    finally:
        for handle in handles.values():
            handle.close()


def _likelihood(scores: list[Token]) -> Likelihood:
    logprobs = [score.logprob for score in scores]
    is_greedy = all(next(iter(score.top or ())) == score.id for score in scores)
    return Likelihood(logprobs, math.fsum(logprobs), is_greedy)
