"""A context that many methods compress, each on a fork, with all the work that they can share."""

import contextlib
import dataclasses
import inspect
import operator
from collections.abc import Sequence
from typing import NamedTuple

from jaxpaged.api.context import Context, handle_of
from jaxpaged.api.llm import LLM, client_of
from jaxpaged.cache.protocols import Compression, Method, Score
from jaxpaged.engine import Scoring, SharedScore, all_reads


class _TracedScore(NamedTuple):
    score: Score
    scoring: Scoring  # It stays alive, since a digest knows a callback only by its address.
    identity: str
    shared: SharedScore


class Trunk:
    """Computes some tokens once, and each score once, however many budgets it is used with.

    Args:
        llm: The engine.
        token_ids: The tokens to compute.
        methods: Those that it will be given. What their scores read is recorded on the way.
        start: A trunk of the same methods that holds the first of these tokens already.
    """

    def __init__(
        self,
        llm: LLM,
        token_ids: list[int],
        methods: Sequence[Method],
        start: "Trunk | None" = None,
    ) -> None:
        self._client = client = client_of(llm)
        request = client.inputs.to_open("the context", token_ids)
        self._scores: list[_TracedScore] = []
        for step in [x for method in methods for x in method.steps if isinstance(x, Compression)]:
            with contextlib.suppress(Exception):  # Then its method alone fails, when it is used.
                if self._shared_by(score := step.score) is None:
                    self._add(
                        score, client.inputs.engine.scoring(token_ids, request.history, score)
                    )
        reads = all_reads(x.scoring.reads for x in self._scores)
        source = handle_of(start.context, client).sequence if start else None
        request = dataclasses.replace(request, context=source, observes=reads)
        [(_, [handle])] = client.run([request])
        self.context: Context = Context(client, handle)

    def compress(self, context: Context, method: Method) -> None:
        """Compresses an unchanged fork of ``self.context``, or that itself if it is the last."""
        first = method.steps[0]
        shared = self._shared_by(first.score) if isinstance(first, Compression) else None
        self._client.edit(handle_of(context, self._client), method, shared)

    def _add(self, score: Score, scoring: Scoring) -> None:
        """Scores that compute the same share a result, as those of ``SnapKV()`` at each budget."""
        identity = f"{scoring.score.digest()} {scoring.probes}"
        shared = next((x.shared for x in self._scores if x.identity == identity), SharedScore())
        self._scores.append(_TracedScore(score, scoring, identity, shared))

    def _shared_by(self, score: Score) -> SharedScore | None:
        # A method of an object is made anew at each lookup, and then only compares equal.
        is_same = operator.eq if inspect.ismethod(score) else operator.is_
        return next((x.shared for x in self._scores if is_same(score, x.score)), None)
