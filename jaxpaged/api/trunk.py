"""A context that many methods compress, each on a fork, with all the work that they can share."""

import contextlib
import dataclasses
from collections.abc import Sequence

from jaxpaged.api.context import Context, handle_of
from jaxpaged.api.llm import LLM, client_of
from jaxpaged.cache.protocols import Compression, Method
from jaxpaged.engine import KnownScores, all_reads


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
        self._known: KnownScores = {}
        request = client.inputs.to_open("the context", token_ids)
        reads = []
        for step in [x for method in methods for x in method.steps if isinstance(x, Compression)]:
            with contextlib.suppress(Exception):  # Then its method alone fails, when it is used.
                scoring = client.inputs.engine.scoring(token_ids, request.history, step.score)
                reads.append(scoring.reads)
        source = handle_of(start.context, client).sequence if start else None
        request = dataclasses.replace(request, context=source, observes=all_reads(reads))
        [(_, [handle])] = client.run([request])
        self.context: Context = Context(client, handle)

    def compress(self, context: Context, method: Method) -> None:
        """Compresses an unchanged fork of ``self.context``, or that itself if it is the last."""
        self._client.edit(handle_of(context, self._client), method, self._known)
