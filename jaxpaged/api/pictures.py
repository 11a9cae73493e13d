"""The engine's cache as pictures: each sequence's pages, and one context's kept tokens."""

from typing import Annotated, get_args

import numpy as np

from jaxpaged import validate
from jaxpaged.api.client import Client
from jaxpaged.cache.groups import GLOBAL, SLIDING
from jaxpaged.cache.spec import KVSpec
from jaxpaged.cache.table.inspection import picture_of
from jaxpaged.engine import IN_PAST, Role, Sequence
from jaxpaged.text.tokenizer import Tokenizer
from jaxpaged.viz.kept import MOST_WORDS, Kept
from jaxpaged.viz.picture import Picture

_EXCERPT = 20  # Characters.
_IN_PAST = " •"  # A past has no text.


def engine_picture(client: Client, only: Sequence | None = None) -> Picture:
    """Returns a picture of every sequence in the cache, or of ``only`` one. It computes nothing."""
    with client.loop.paused() as engine:
        table, held = engine.inspect()

        def label(slot: int) -> str:
            role, sequence = held[slot]
            computed = sequence.token_ids[sequence.history.start : sequence.num_computed]
            return f"{role} {_ending(computed, client.inputs.text.tokenizer)}"

        slots = [slot for slot, (_, sequence) in held.items() if only in (None, sequence)]
        slots.sort(key=lambda slot: get_args(Role).index(held[slot][0]))
        picture = picture_of(table, client.inputs.sizes.memory.spec, slots, label)
        contexts = engine.contexts if only is None else [only]
        if absent := sum(context.slot is None for context in contexts):
            picture.notes.append(f"Contexts that hold no pages until they are used: {absent:,}.")
        return picture


def kept_picture(
    kept: Annotated[np.ndarray, "layers kv_heads tokens"],
    tokens: list[int],
    spec: KVSpec,
    tokenizer: Tokenizer | None,
    start: int = 0,
    end: int | None = None,
) -> Kept:
    """Returns the tokens that each global pool holds. A sliding one just holds its window."""
    if not tokens:
        raise ValueError("an empty context has no tokens to show: extend it first")
    if not spec.groups:
        raise ValueError("all of this model's layers recur, so none of them keeps tokens to show")
    start = validate.integer("start", start, 0, len(tokens) - 1)
    end = len(tokens) if end is None else validate.integer("end", end, start + 1, len(tokens))
    layers = {
        layer: np.array(kept[layer, : spec.layers[layer].kv_heads, start:end])
        for layer in spec.owners(GLOBAL) or spec.owners(SLIDING)
    }
    parts = [(start, end)]
    if end - start > MOST_WORDS:
        parts = [(start, start + MOST_WORDS // 2), (end - MOST_WORDS // 2, end)]
    passages = {a: _words(tokens[:a], tokens[a:b], tokenizer) for a, b in parts}
    notes = []
    if spec.states:
        notes.append(f"Recurrent layers, which keep a state and no tokens: {len(spec.states):,}.")
    if others := len(spec.layers) - len(layers) - len(spec.states):
        notes.append(f"Layers that slide or share another's KV, and are left out: {others:,}.")
    return Kept(layers, start, passages, notes)


def _words(earlier: list[int], tokens: list[int], tokenizer: Tokenizer | None) -> list[str]:
    """Returns each token's text, or else its id. A split character goes to its last token."""
    if unknown := tokens.count(IN_PAST):
        return [_IN_PAST] * unknown + (
            _words([], tokens[unknown:], tokenizer) if tokens[unknown:] else []
        )
    if tokenizer is None:
        return [f" {token}" for token in tokens]
    stream = tokenizer.stream([x for x in earlier if x != IN_PAST])
    words = [stream.push(x) if tokenizer.has_text(x) else f"[{x}]" for x in tokens]
    return [*words[:-1], words[-1] + stream.flush()]


def _ending(tokens: list[int], tokenizer: Tokenizer | None) -> str:
    """Returns the end of the text, or else of the ids, since that is where forks differ."""
    if tokenizer is None:
        return f"[{'… ' * (len(tokens) > 3)}{' '.join(map(str, tokens[-3:]))}]"
    text = tokenizer.decode(tokens[-_EXCERPT:])
    cut = len(text) > _EXCERPT or len(tokens) > _EXCERPT
    return f"“{'…' * cut}{text[-_EXCERPT:]}”"
