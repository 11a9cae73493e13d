"""The engine's cache as a picture, with each row named for what it is and how it ends."""

from jaxpaged.cache.picture import picture_of
from jaxpaged.engine.core import Engine
from jaxpaged.engine.store import Seq
from jaxpaged.io.tokenizer import Tokenizer
from jaxpaged.viz.picture import Picture

_ROLES = "running", "context", "cached prefix"  # In the order in which they are drawn.
_EXCERPT = 20  # Characters.


def engine_picture(engine: Engine, tokenizer: Tokenizer | None, only: Seq | None = None) -> Picture:
    """Every sequence in the cache, or ``only`` one. It computes nothing that is missing."""
    with engine.turn():
        store = engine.store
        seqs = {slot: seq for slot, seq in store.seated.items() if only in (None, seq)}

        def role(slot: int) -> str:
            if seqs[slot] in store.contexts:
                return "context"
            return "cached prefix" if seqs[slot] in store.parked else "running"

        def label(slot: int) -> str:
            return f"{role(slot)} {_ending(seqs[slot].tokens[: seqs[slot].length], tokenizer)}"

        slots = sorted(seqs, key=lambda slot: _ROLES.index(role(slot)))
        picture = picture_of(engine.runner.kv.table, slots, label)
        contexts = store.contexts if only is None else [only]
        if absent := sum(seq.slot is None for seq in contexts):
            picture.notes.append(f"Contexts that hold no pages until they are used: {absent:,}.")
        return picture


def _ending(tokens: list[int], tokenizer: Tokenizer | None) -> str:
    """The end of the text, or else of the ids, since that is where forks differ."""
    if tokenizer is None:
        return f"[{'… ' * (len(tokens) > 3)}{' '.join(map(str, tokens[-3:]))}]"
    text = tokenizer.decode(tokens[-_EXCERPT:])
    cut = len(text) > _EXCERPT or len(tokens) > _EXCERPT
    return f"“{'…' * cut}{text[-_EXCERPT:]}”"
