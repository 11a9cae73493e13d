"""Takes guesses from a smaller model, which runs in an engine of its own."""

import dataclasses
import itertools
from collections.abc import Iterator

from jax.stages import Lowered

from jaxpaged.cache.spec import KVSpec
from jaxpaged.engine import Answer, Drafter, DraftRequest, Engine, EngineConfig, Request, Sizes
from jaxpaged.models.serving.flat_model import FlatModel

# A draft's step takes the host's time too, however small its weights.
_LEAST_COST = 0.02
# A draft that is nearly as large as the model would never pay, but it was asked for.
_MOST_COST = 0.25
_LEAST_READ = 16  # New tokens that each reply may bring to a round, whatever the others do.
_PREFIXES_PER_ROW = 4  # Each round leaves two, and the next goes on from one of them.


def draft_config(spec: KVSpec, float_bytes: int, served: Sizes) -> EngineConfig:
    """Returns the settings of a draft's engine. Its pools need no more pages than the model's."""
    given, rows = served.config, min(served.max_seqs, max(served.guessing_step // 2, 1))
    config = EngineConfig(
        dtype=given.dtype,
        backend=given.backend,
        page_size=given.page_size,
        max_len=min(served.longest, spec.max_positions),
        max_seqs=rows,
        max_contexts=_PREFIXES_PER_ROW * rows,
        chunk_size=served.chunk_size,
    )
    default = Sizes.requested(spec, config).with_pools(float_bytes)
    one = default.memory.pools(1, default.max_len, default.chunk_size)
    most = max(served.num_pages.values())
    pages = {group: min(n, max(one[group], most)) for group, n in default.num_pages.items()}
    return dataclasses.replace(config, num_pages=pages)


class ModelDrafter(Drafter):
    """Makes each round of guesses a short request, which finds the last round in the prefix cache.

    So it keeps nothing for each reply, and the draft may be any model that an engine serves.
    """

    def __init__(
        self, model: FlatModel, spec: KVSpec, tokens: int, served_bytes: int, served: Sizes
    ) -> None:
        self._engine = Engine(model, spec, draft_config(spec, model.float_bytes(), served))
        self._vocab_size = min(spec.vocab_size, served.memory.spec.vocab_size)
        self.most_guesses, self.weight_bytes = tokens, model.nbytes
        self.cost = min(_LEAST_COST + model.nbytes / served_bytes, _MOST_COST)

    def guess(self, requests: list[DraftRequest]) -> list[Answer]:
        """Reads about a chunk of new tokens at most, so that no long prompt holds up a step."""
        answers: list[Answer] = [[] for _ in requests]
        numbers: dict[Request, int] = {}
        budget = self._engine.sizes.chunk_size
        for number, wanted in enumerate(requests):
            token_ids, salt = wanted.token_ids, wanted.salt
            count = min(wanted.most, self._engine.sizes.longest - len(token_ids))
            if count <= 0 or max(token_ids) >= self._vocab_size:
                continue
            cached = self._engine.num_cached(token_ids, salt)
            end = min(len(token_ids), cached + max(budget, _LEAST_READ))
            budget -= end - cached
            is_ready = end == len(token_ids)
            samples = [wanted.sample.for_draft(token_ids, count)] if is_ready else []
            numbers[Request(token_ids=token_ids[:end], samples=samples, salt=salt)] = number
        errors = self._run(list(numbers))
        for request, number in numbers.items():
            answers[number] = errors.get(request) or self._guesses_of(request)
        return answers

    def room(self, replies: int) -> int:
        """With more, their prefixes would evict one another, and be computed again each round."""
        sizes = self._engine.sizes
        # Each has guesses, a partly filled page, and a copy of that in its last round's prefix.
        margins = (replies - 1) * (self.most_guesses + 2 * sizes.memory.page_size)
        return sizes.memory.capacity(sizes.num_pages) - margins

    def warmup(self) -> Iterator[Lowered | None]:
        return self._engine.warmup()

    def sleep(self) -> None:
        self._engine.sleep()

    def wake(self) -> None:
        self._engine.wake()

    def clear_cache(self) -> None:
        self._engine.clear_cache()

    def _run(self, requests: list[Request]) -> dict[Request, Exception]:
        """Runs requests to their ends, and returns the errors of any that failed."""
        errors: dict[Request, Exception] = {}
        try:
            for request in requests:
                self._engine.add([request])  # One by one, or they would fail together.
            while self._engine.has_work:
                errors |= {x.request: x.error for x in self._engine.step() if x.error}
        finally:
            self._engine.abort(requests)
        for error in errors.values():
            error.add_note("This is an error of the draft model.")
        return errors

    def _guesses_of(self, request: Request) -> Answer:
        if not request.samples:
            return None
        drawn = request.samples[0].token_ids
        return list(itertools.takewhile(lambda token: token < self._vocab_size, drawn))
