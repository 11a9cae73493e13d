"""Which earlier states of a sequence are worth keeping, for a model with recurrent layers.

A state cannot be truncated, so a rewind or a prefix hit starts from a *snapshot*: an idle fork of
the sequence as it was at some length. Snapshots are cached prefixes, and give way as those do.
"""

from jaxpaged.engine.sequence import Sequence

MOST_SNAPSHOTS = 4  # That one sequence keeps for itself.
LEAST_INTERVAL = 512  # Tokens between those along a prompt. Each one ends a step's chunk.


def thinned(snapshots: list[Sequence], length: int) -> tuple[Sequence, ...]:
    """Returns those to keep for a sequence of that ``length``, oldest first.

    One is worth the tokens that it saves over the one before it, and less the further back it lies.
    """
    by_length = {x.num_computed: x for x in snapshots if x.slot is not None}
    kept = sorted(by_length)
    while len(kept) > MOST_SNAPSHOTS:
        pairs = zip([0, *kept], kept[:-1], strict=False)
        kept.remove(min(pairs, key=lambda x: (x[1] - x[0]) / (length - x[1] + 1))[1])
    return tuple(by_length[each] for each in kept)
