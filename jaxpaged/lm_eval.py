"""A model for EleutherAI's lm-evaluation-harness, with the rules of its transformers backend."""

import itertools
import json
import random
from collections.abc import Iterator, Mapping
from typing import Any

from lm_eval import utils
from lm_eval.api.instance import Instance
from lm_eval.api.model import TemplateLM
from lm_eval.api.registry import register_model
from lm_eval.models.utils import normalize_gen_kwargs, postprocess_generated_text
from tqdm import tqdm

from jaxpaged import validate
from jaxpaged.api.llm import LLM
from jaxpaged.sampling.params import SamplingParams
from jaxpaged.text.messages import ChatOptions, Messages
from jaxpaged.text.tokenizer import render
from jaxpaged.warning import warn

__all__ = ["JaxPagedLM"]

# The texts, which a rolling window lacks, then the ids of the context and of the continuation.
_Pair = tuple[tuple[str, str] | None, list[int], list[int]]

_TOKENS_AT_ONCE = 8_192  # Between two moves of the bar.
_SAMPLING = ("temperature", "top_k", "top_p", "min_p", "min_new_tokens", "repetition_penalty")
_CHANGES_NOTHING = {"num_beams": 1, "num_return_sequences": 1}


@register_model("jaxpaged")
class JaxPagedLM(TemplateLM):
    """Answers the harness's requests with an ``LLM``. See docs/evaluation.md."""

    def __init__(
        self,
        llm: LLM,
        *,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        progress: bool = True,
    ) -> None:
        super().__init__()
        validate.instance("llm", llm, LLM, "a jaxpaged.LLM")
        if llm.tokenizer is None:
            raise ValueError("the harness's tasks are text, and this model has no tokenizer")
        self.llm = llm
        self.tokenizer: Any = llm.tokenizer
        self.max_length: int = llm.settings["max_len"]
        self._variables = ChatOptions.of(None, chat_template_kwargs, False).variables
        self._is_quiet = not validate.flag("progress", progress)

    @classmethod
    def create_from_arg_obj(
        cls, arg_dict: dict[str, Any], additional_config: Any = None
    ) -> "JaxPagedLM":
        """From ``pretrained`` and ``LLM``'s keywords. The engine makes its own batches."""
        options = dict(arg_dict)
        if "pretrained" not in options:
            raise ValueError("model_args must name the model, as in pretrained=owner/repo")
        variables = options.pop("chat_template_kwargs", None)
        return cls(LLM(options.pop("pretrained"), **options), chat_template_kwargs=variables)

    @classmethod
    def create_from_arg_string(cls, arg_string: str, additional_config: Any = None) -> "JaxPagedLM":
        return cls.create_from_arg_obj(utils.simple_parse_args_string(arg_string))

    def get_model_info(self) -> dict[str, Any]:
        """The harness adds this to its results' ``config``."""
        return {"settings": self.llm.settings, "chat_template_kwargs": dict(self._variables)}

    @property
    def eot_token_id(self) -> int:
        return self.tokenizer.eos_token_id

    @property
    def prefix_token_id(self) -> int:
        """What stands for an empty context."""
        bos = self.tokenizer.bos_token_id
        if bos is None and self.eot_token_id is None:
            raise ValueError("the harness needs a tokenizer with a bos_token or an eos_token")
        return self.eot_token_id if bos is None else bos

    @property
    def tokenizer_name(self) -> str:
        """The harness caches rendered requests by it, so it covers all that renders them."""
        return utils.hash_string(json.dumps([repr(self.tokenizer), self._variables]))[:16]

    def tok_encode(
        self, string: str, add_special_tokens: bool | None = None, **kwargs: Any
    ) -> list[int]:
        if add_special_tokens is None:
            prefix = self.tokenizer.decode([self.prefix_token_id], skip_special_tokens=False)
            add_special_tokens = not string.startswith(prefix)
        return self.tokenizer.encode(string, add_special_tokens)

    def apply_chat_template(
        self, chat_history: Messages, add_generation_prompt: bool = True
    ) -> str:
        options = ChatOptions(variables=self._variables, continues=not add_generation_prompt)
        try:
            return render(self.tokenizer, chat_history, options).text
        except ValueError:
            others = [x for x in chat_history if x["role"] != "system"]
            if len(others) == len(chat_history):
                raise
        text = render(self.tokenizer, others, options).text
        warn("this chat template takes no system message, so it is left out, as the harness does")
        return text

    def loglikelihood_rolling(
        self, requests: list[Instance], disable_tqdm: bool = False
    ) -> list[float]:
        check_rolling(self.llm, "a rolling log-likelihood")
        windows = [self._windows(request.args[0]) for request in requests]
        scores = iter(self._loglikelihood_tokens([*itertools.chain(*windows)], disable_tqdm))
        totals = [sum((next(scores)[0] for _ in each), 0.0) for each in windows]
        for request, total in zip(requests, totals, strict=True):
            self.cache_hook.add_partial("loglikelihood_rolling", request.args, total)
        return totals

    def generate_until(self, requests: list[Instance], disable_tqdm: bool = False) -> list[str]:
        jobs = [self._generation(*request.args) for request in requests]
        texts = [""] * len(jobs)
        with self._bar("Generating", len(jobs), disable_tqdm) as bar:
            for index, result in self.llm.generate_each(jobs):
                # Not `.text`: the harness decodes a reply alone, which can drop its first space.
                text = self.tokenizer.decode(result.outputs[0].token_ids)
                texts[index] = postprocess_generated_text(text, list(jobs[index][1].stop), None)
                self.cache_hook.add_partial("generate_until", requests[index].args, texts[index])
                bar.update()
        return texts

    def _loglikelihood_tokens(
        self, requests: list[_Pair], disable_tqdm: bool = False, **kwargs: Any
    ) -> list[tuple[float, bool]]:
        contexts, answers = [self._fitted(*request) for request in requests], {}
        continuations = [continuation for _, _, continuation in requests]
        with self._bar("Scoring", len(requests), disable_tqdm) as bar:
            for batch in _batches(contexts, continuations):
                results = self.llm.loglikelihood(
                    [contexts[index] for index in batch], [continuations[index] for index in batch]
                )
                for index, result in zip(batch, results, strict=True):
                    answers[index] = result.total, result.is_greedy
                    if (texts := requests[index][0]) is not None:
                        self.cache_hook.add_partial("loglikelihood", texts, answers[index])
                bar.update(len(batch))
        return [answers[index] for index in range(len(requests))]

    def _windows(self, text: str) -> list[_Pair]:
        windows = utils.get_rolling_token_windows(
            self.tok_encode(text), self.prefix_token_id, self.max_length, context_len=1
        )
        return [(None, context, new) for context, new in map(utils.make_disjoint_window, windows)]

    def _fitted(
        self, texts: tuple[str, str] | None, context: list[int], continuation: list[int]
    ) -> list[int]:
        if not (context and continuation):
            shown = texts and (texts[0][-40:], texts[1][:40])
            raise ValueError(
                f"tokenised together, {shown} leave no token on one side of the seam: "
                "change the task's prompt or its target_delimiter"
            )
        # One more than the longest sequence, since the last token is never computed.
        return self._left_truncated(context, self.max_length + 1, len(continuation))

    def _left_truncated(self, context: list[int], most: int, following: int) -> list[int]:
        if following >= most:
            raise ValueError(
                f"a continuation or a reply of {following:,} tokens leaves no room for its "
                f"context, as max_len is {self.max_length:,}: raise max_len"
            )
        if len(context) + following > most:
            warn(f"some contexts lose their start, to fit max_len ({self.max_length:,})")
        return context[following - most :]

    def _generation(self, text: str, asked: dict[str, Any]) -> tuple[list[int], SamplingParams]:
        given: dict[str, Any] = dict(normalize_gen_kwargs(asked))
        until, max_tokens = given.pop("until"), given.pop("max_gen_toks")
        ids = self._left_truncated(self.tok_encode(text), self.max_length, max_tokens)
        if (total := given.pop("max_length", None)) is not None:
            max_tokens = validate.integer("max_length", total, len(ids) + 1) - len(ids)
        params = self.llm.default_params(
            max_tokens=max_tokens,
            stop=[x for x in until if x],
            stop_token_ids=[] if self.eot_token_id is None else [self.eot_token_id],
            seed=random.getrandbits(64),  # The harness seeds this, and its repeats must differ.
            **_sampling(given),
        )
        return self.llm.check(ids, params), params

    def _bar(self, label: str, total: int, is_off: bool) -> tqdm:
        return tqdm(desc=label, total=total, unit="request", disable=is_off or self._is_quiet)


def check_rolling(llm: LLM, what: str) -> None:
    if llm.settings["acts_after_prompt"]:
        raise ValueError(
            f"this policy acts only after a prompt, so {what} has no score under it: "
            "use a task with prompts, or a TopTokens with an interval"
        )


def _sampling(given: dict[str, Any]) -> dict[str, Any]:
    """``SamplingParams``' keywords for those of transformers."""
    samples = given.pop("do_sample")
    kept = {k: x for k, x in given.items() if x is not None and x != _CHANGES_NOTHING.get(k)}
    if unknown := sorted(kept.keys() - set(_SAMPLING)):
        raise ValueError(
            f"cannot generate with {', '.join(unknown)}: a task's generation_kwargs may have "
            f"until, max_gen_toks, max_length, do_sample, {', '.join(_SAMPLING)}"
        )
    kept["temperature"] = float(kept.get("temperature", 0))
    if samples and not kept["temperature"]:
        raise ValueError("do_sample needs a temperature above 0")
    return {name.replace("_new_", "_"): value for name, value in kept.items()}


def _batches(contexts: list[list[int]], continuations: list[list[int]]) -> Iterator[list[int]]:
    """Indices. Equal contexts stay in one batch, and those that start alike are neighbours."""
    batch: list[int] = []
    tokens = 0
    order = sorted(range(len(contexts)), key=contexts.__getitem__)
    for context, indices in itertools.groupby(order, key=contexts.__getitem__):
        batch += (sharing := list(indices))
        tokens += len(context) + sum(len(continuations[index]) for index in sharing)
        if tokens >= _TOKENS_AT_ONCE:
            yield batch
            batch, tokens = [], 0
    if batch:
        yield batch
