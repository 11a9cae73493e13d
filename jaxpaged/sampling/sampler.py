"""The one sampler: from a step's logits to each row's next token.

The host picks the programs that a batch's settings need, and gives them those settings as data.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import Annotated

import jax
import numpy as np
from jax import Array
from jax.sharding import Mesh

from jaxpaged import validate
from jaxpaged.device.sharding import place, to_host
from jaxpaged.sampling import grammar, logprobs
from jaxpaged.sampling.draw import WARMUP_PARAMS, DrawResults, DrawSettings, draw
from jaxpaged.sampling.logit_adjustments import Logits, copy, get_row, mask, penalise, set_row
from jaxpaged.sampling.logprobs import TopLogprobs
from jaxpaged.sampling.params import SamplingParams
from jaxpaged.sampling.penalties import Penalties
from jaxpaged.sampling.state import Sample, Token
from jaxpaged.traced import Traced

_PADDING = SamplingParams(temperature=0), 0, 0, 0  # A row for `DrawSettings.of`.
_Errors = dict[int, Exception]  # By row.


@dataclasses.dataclass(frozen=True)
class Drawn:
    """A draw that the device may still be working on."""

    _picks: DrawResults
    _likeliest: TopLogprobs
    _rows: Sequence[tuple[SamplingParams, int] | None]  # Params and position, at the draw.
    _errors: _Errors

    @property
    def tokens(self) -> Annotated[Array, "rows"]:
        """A valid id for every row, on the device, so the next step can take them unread."""
        return self._picks.tokens

    def results(self) -> list[Token | Exception | None]:
        """Waits for the device, and returns each row's token or error, or None for padding."""
        tokens, chosen, log_totals, allowed = (to_host(x).tolist() for x in self._picks)

        def result(row: int, params: SamplingParams, position: int) -> Token | Exception:
            if not math.isfinite(log_totals[row]):
                return FloatingPointError(f"the logits after {position:,} tokens are not finite")
            if row in self._errors:
                return self._errors[row]
            if not allowed[row]:
                return ValueError(
                    f"no token is left to draw at position {position:,}: logit_bias, min_tokens, "
                    "stop_token_ids, logits_processor and the constraint together rule out all"
                )
            top = self._likeliest.of(row, params.logprobs)
            return Token(id=tokens[row], logprob=chosen[row], top=top)

        return [None if x is None else result(row, *x) for row, x in enumerate(self._rows)]


class Sampler:
    """Draws and scores tokens. It never changes the logits, which a mesh must replicate."""

    def __init__(self, vocab_size: int, max_len: int, mesh: Mesh | None) -> None:
        self._vocab_size, self._max_len, self._mesh = vocab_size, max_len, mesh

    def check(self, params: SamplingParams) -> SamplingParams:
        """Refuses what cannot work with this vocabulary, and freezes any ``logits_processor``."""
        for name in ("stop_token_ids", "logit_bias", "suppress_tokens"):
            ids = np.array(list(getattr(params, name) or ()))
            validate.in_vocabulary(name, ids, self._vocab_size)
        for name in ("logprobs", "prompt_logprobs"):
            if (count := getattr(params, name) or 0) > self._vocab_size:
                raise ValueError(
                    f"{name} is {count:,}, but the vocabulary has only {self._vocab_size:,} tokens"
                )
        if not (params.logits_processor and params.max_tokens):
            return params
        arguments = *self._generated(params, []), np.zeros(self._vocab_size, np.float32)
        function = Traced.of(params.logits_processor, *arguments)
        result = jax.eval_shape(Traced.run, function, *arguments)
        if getattr(result, "shape", None) != (self._vocab_size,):
            raise ValueError(
                f"logits_processor must return logits of shape ({self._vocab_size},): got {result}"
            )
        return dataclasses.replace(params, logits_processor=jax.device_put(function))

    def draw(self, logits: Logits, samples: Sequence[Sample | None]) -> Drawn:
        """Dispatches a draw for each sample. Other rows are padding.

        It waits for the device only to run a ``logits_processor``, or to see whether a constrained
        reply opens with reasoning or a call.
        """
        live = {row: sample for row, sample in enumerate(samples) if sample is not None}
        adjusted, errors = self._adjust(logits, live)
        rows = [_PADDING] * len(logits)
        for row, sample in live.items():
            position = sample.position + sample.noise_offset
            rows[row] = sample.params, sample.seed, sample.index, position
        picks = draw(adjusted, DrawSettings.of(rows), raw=logits)
        likeliest = TopLogprobs(logits, picks.log_total, (x.params.logprobs for x in live.values()))
        asked = [None if x is None else (x.params, x.position) for x in samples]
        return Drawn(_picks=picks, _likeliest=likeliest, _rows=asked, _errors=errors)

    def score(self, logits: Logits, tokens: Sequence[int], top: int | None) -> list[Token | None]:
        """Returns the log-probability of a token in each of the first rows, or None on overflow.

        A token's ``top`` has the ``top`` likeliest ids, and then its own.
        """
        padded = np.zeros(len(logits), np.int32)
        padded[: len(tokens)] = tokens
        chosen, log_total = logprobs.score(logits, padded)
        likeliest = TopLogprobs(logits, log_total, [top])
        scored: list[Token | None] = []
        finite = np.isfinite(to_host(log_total))
        for row, logprob in enumerate(to_host(chosen)[: len(tokens)].tolist()):
            token, best = int(tokens[row]), likeliest.of(row, top)
            best = None if best is None else best | {token: logprob}
            scored.append(Token(id=token, logprob=logprob, top=best) if finite[row] else None)
        return scored

    def warmup(self, logits: Logits) -> None:
        """Compiles every program for logits like these."""
        adjusted = penalise(copy(logits), {0: Penalties(SamplingParams(logit_bias={0: 0}))})
        adjusted = set_row(adjusted, 0, place(to_host(get_row(adjusted, 0)), self._mesh))
        allowed = np.ones((len(logits), math.ceil(self._vocab_size / 32)), np.uint32)
        adjusted = mask(adjusted, place(allowed, self._mesh))
        for params in WARMUP_PARAMS:
            draws = DrawSettings.of([(params, 0, 0, 0)] * len(logits))
            for source in (logits, adjusted):
                TopLogprobs(logits, draw(source, draws, raw=logits).log_total, logprobs.SIZES)
        for size in logprobs.SIZES:
            self.score(logits, [0], size)

    def _adjust(self, logits: Logits, samples: dict[int, Sample]) -> tuple[Logits, _Errors]:
        """Applies penalties, processors and constraints."""
        tables = {row: x.penalties for row, x in samples.items() if x.penalties}
        processed = {row: x for row, x in samples.items() if x.params.logits_processor}
        matchers = {row: x.matcher for row, x in samples.items() if x.matcher}
        errors: _Errors = {}
        if tables or processed or matchers:
            logits = copy(logits)
        if tables:
            logits = penalise(logits, tables)
        for row, sample in processed.items():
            # The row goes by way of the host. On the device, a failure would spoil every row.
            values = to_host(get_row(logits, row))
            try:
                values = self._process(sample.params, sample.token_ids, values)
            except Exception as error:  # The user's function may raise anything.
                errors[row] = error
            else:
                logits = set_row(logits, row, place(values, self._mesh))
        if matchers:
            asking = [row for row, x in matchers.items() if x.wants_likeliest]
            likeliest = {row: int(to_host(get_row(logits, row)).argmax()) for row in asking}
            allowed = grammar.allowed_tokens(matchers, len(logits), likeliest)
            logits = mask(logits, place(allowed, self._mesh))
            errors |= {row: failure for row, x in matchers.items() if (failure := x.error)}
        return logits, errors

    def _process(self, params: SamplingParams, ids: list[int], logits: np.ndarray) -> np.ndarray:
        """Runs the ``logits_processor`` on one row. Raises if it leaves no token to draw."""
        assert isinstance(params.logits_processor, Traced), "`check` has frozen it"
        result = params.logits_processor.run(*self._generated(params, ids), logits)
        processed = np.minimum(np.asarray(result, np.float32), np.finfo(np.float32).max)
        if not processed.max() > -np.inf:
            raise ValueError(
                f"logits_processor gave a NaN, or -inf for every token, after {len(ids)} tokens: "
                "it must leave one to draw"
            )
        return processed

    def _generated(self, params: SamplingParams, ids: list[int]) -> tuple[np.ndarray, np.int32]:
        padded = np.zeros(min(params.max_tokens, self._max_len), np.int32)
        padded[: len(ids)] = ids
        return padded, np.int32(len(ids))
