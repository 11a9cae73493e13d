"""A model for EleutherAI's lm-evaluation-harness, with the rules of its transformers backend."""

import itertools
import json
import random
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from lm_eval import utils
from lm_eval.api.instance import Instance
from lm_eval.api.model import TemplateLM
from lm_eval.api.registry import register_model
from lm_eval.models.utils import normalize_gen_kwargs, postprocess_generated_text
from tqdm import tqdm

from jaxpaged import LLM, CompletionOutput, SamplingParams, validate
from jaxpaged.api.inputs import Question
from jaxpaged.lm_eval.arguments import read_arguments
from jaxpaged.text.chat import Chat
from jaxpaged.text.messages import ChatOptions, Messages
from jaxpaged.text.tokenizer import is_special, read_rendered, render
from jaxpaged.warning import warn

__all__ = ["JaxPagedLM"]

# A pair's texts (None for a rolling window), then the ids of the context and of the continuation.
_Pair = tuple[tuple[str, str] | None, list[int], list[int]]

_CACHE_OWNER = "jaxpaged"  # The key of the settings in the harness's cache.
_TOKENS_AT_ONCE = 8_192  # Between two moves of the bar.
_SAMPLING = ("temperature", "top_k", "top_p", "min_p", "min_new_tokens", "repetition_penalty")
_CHANGES_NOTHING = {"num_beams": 1, "num_return_sequences": 1}


@register_model("jaxpaged")
class JaxPagedLM(TemplateLM):
    """Answers lm-evaluation-harness's requests with an ``LLM``, under that engine's policy.

    Pass it as ``model`` to ``lm_eval.simple_evaluate``. It makes its own batches.

    Args:
        llm: The engine, which must have a tokenizer. Its ``max_len`` is the ``max_length``.
        chat_template_kwargs: The template's variables, such as ``{"enable_thinking": False}``.
        progress: Shows a bar for each kind of request.
        add_bos_token: Whether a text starts with the BOS. By default the tokenizer decides.
        prefix_token_id: The token that stands for an empty context; by default the BOS or the EOS.
        think_end_token: The text or id that ends reasoning. Only what follows it is the answer.
    """

    def __init__(
        self,
        llm: LLM,
        *,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        progress: bool = True,
        add_bos_token: bool | None = None,
        prefix_token_id: int | None = None,
        think_end_token: str | int | None = None,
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
        self._adds_bos = validate.instance("add_bos_token", add_bos_token, bool | None, "a bool")
        self._prefix = prefix_token_id
        if prefix_token_id is not None:
            llm.check([validate.integer("prefix_token_id", prefix_token_id, least=0)])
        if isinstance(think_end_token, int) or str(think_end_token).isdigit():
            think_end_token = self._decode_verbatim([int(str(think_end_token))])
        self._think_end = validate.instance("think_end_token", think_end_token, str | None, "text")

    @classmethod
    def create_from_arg_obj(
        cls, arg_dict: dict[str, Any], additional_config: Any = None
    ) -> "JaxPagedLM":
        """Loads a model from the harness's usual ``model_args`` and ``LLM``'s keywords."""
        model, engine, wrapper = read_arguments(arg_dict)
        return cls(LLM(model, **engine), **wrapper)

    @classmethod
    def create_from_arg_string(cls, arg_string: str, additional_config: Any = None) -> "JaxPagedLM":
        return cls.create_from_arg_obj(utils.simple_parse_args_string(arg_string))

    def get_model_info(self) -> dict[str, Any]:
        """Returns the settings, which the harness adds to its results' ``config``."""
        return {
            "settings": self.llm.settings,
            "chat_template_kwargs": dict(self._variables),
            "add_bos_token": self._adds_bos,
            "think_end_token": self._think_end,
        }

    def set_cache_hook(self, cache_hook: Any) -> None:
        """Ties the harness's cache to this model, since it knows a request only by its text."""
        if cache_hook.dbdict is not None:
            given = {"add_bos_token": self._adds_bos, "prefix_token_id": self._prefix}
            given |= {"think_end_token": self._think_end, "max_length": self.max_length}
            ours = self.llm.identity | given
            theirs = cache_hook.dbdict.setdefault(_CACHE_OWNER, ours)
            if differing := [x for x in theirs | ours if theirs.get(x) != ours.get(x)]:
                raise ValueError(
                    f"the use_cache file has answers from another {', '.join(differing)}: "
                    "give each model and policy a file of its own"
                )
        super().set_cache_hook(cache_hook)

    @property
    def eot_token_id(self) -> int:
        return self.tokenizer.eos_token_id

    @property
    def prefix_token_id(self) -> int:
        """The token that stands for an empty context."""
        bos = self.tokenizer.bos_token_id if self._prefix is None else self._prefix
        if bos is None and self.eot_token_id is None:
            raise ValueError("the harness needs a tokenizer with a bos_token or an eos_token")
        return self.eot_token_id if bos is None else bos

    @property
    def tokenizer_name(self) -> str:
        """A digest of all that renders a request, by which the harness caches renderings."""
        return utils.hash_string(json.dumps([repr(self.tokenizer), self._variables]))[:16]

    def tok_encode(
        self, string: str, add_special_tokens: bool | None = None, **kwargs: Any
    ) -> list[int]:
        if add_special_tokens is not None:
            return self.tokenizer.encode(string, add_special_tokens)
        has_prefix = string.startswith(self._decode_verbatim([self.prefix_token_id]))
        ids = self.tokenizer.encode(string, self._adds_bos is not False and not has_prefix)
        bos = self.tokenizer.bos_token_id
        return [bos, *ids] if self._adds_bos and bos is not None and ids[:1] != [bos] else ids

    def apply_chat_template(
        self, chat_history: Messages, add_generation_prompt: bool = True
    ) -> str:
        options = ChatOptions(variables=self._variables, continues=not add_generation_prompt)
        try:
            return render(self.tokenizer, chat_history, options).text
        except ValueError:
            if [x["role"] for x in chat_history[:2]] != ["system", "user"]:
                raise
        # The template takes no system message. The harness would leave the instruction out.
        system, first, *rest = chat_history
        joined = {"role": "user", "content": f"{system['content']}\n\n{first['content']}"}
        return render(self.tokenizer, [joined, *rest], options).text

    def loglikelihood(
        self, requests: list[Instance], disable_tqdm: bool = False
    ) -> list[tuple[float, bool]]:
        pairs = [(request.args, *self._encode_texts(*request.args)) for request in requests]
        return self._loglikelihood_tokens(pairs, disable_tqdm)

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
        prepared = [self._prepare_generation(*request.args) for request in requests]
        texts = [""] * len(prepared)
        # The engine does not know `think_end_token`, so its stops would act on the reasoning.
        asked: Any = [
            (x, replace(params, stop=()) if self._think_end else params) for x, params in prepared
        ]
        with self._progress_bar("Generating", len(prepared), disable_tqdm) as bar:
            for index, result in self.llm.generate_each(asked):
                question, params = prepared[index]
                text = self._answer(question.chat, result.outputs[0])
                texts[index] = postprocess_generated_text(text, list(params.stop), None)
                self.cache_hook.add_partial("generate_until", requests[index].args, texts[index])
                bar.update()
        return texts

    def _loglikelihood_tokens(
        self, requests: list[_Pair], disable_tqdm: bool = False, **kwargs: Any
    ) -> list[tuple[float, bool]]:
        # One more than the longest sequence, since the last token is never computed.
        contexts = [self._left_truncated(x, self.max_length + 1, len(y)) for _, x, y in requests]
        continuations = [continuation for _, _, continuation in requests]
        answers = {index: (0.0, True) for index, ids in enumerate(continuations) if not ids}
        with self._progress_bar("Scoring", len(requests) - len(answers), disable_tqdm) as bar:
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
        self._check_pools_cut_nothing(len(ids := self.tok_encode(text)), self.max_length)
        windows = utils.get_rolling_token_windows(
            ids, self.prefix_token_id, self.max_length, context_len=1
        )
        return [(None, context, new) for context, new in map(utils.make_disjoint_window, windows)]

    def _encode_texts(self, context: str, continuation: str) -> tuple[list[int], list[int]]:
        """Splits a pair's tokens as the harness does, but leaves neither side without a token."""
        if (chat := self._reasoning_chat(context)) and chat.is_reasoning:
            context += chat.reasoning_ending  # What is scored is the answer.
        if not context:
            ids, prefix = self.tok_encode(continuation, False), self.prefix_token_id
            return [prefix], ids[1:] if ids[:1] == [prefix] else ids
        before, after = self._encode_pair(context, continuation)
        if continuation and not after:
            following = context[len(context.rstrip()) :] + continuation
            after = self.tokenizer.encode_continuation(following)
        return before or [self.prefix_token_id], after

    def _reasoning_chat(self, prompt: str) -> Chat | None:
        """Reads a prompt's text as a rendered chat, or returns None if the model cannot reason."""
        if self.tokenizer.chat_template is None:
            return None
        chat = read_rendered(self.tokenizer, prompt, ChatOptions(variables=self._variables))
        return chat if chat.format.reasoning else None

    def _answer(self, chat: Chat | None, reply: CompletionOutput) -> str:
        """Returns the text that follows any reasoning."""
        ids, marker, form = reply.token_ids, self._think_end, chat and chat.format.reasoning
        if marker and is_special(self.tokenizer, marker):  # Which the decoded text would lack.
            ends = [
                i + 1 for i, token in enumerate(ids) if self._decode_verbatim([token]) == marker
            ]
            return self.tokenizer.decode(ids[max(ends, default=0) :]).lstrip()
        if marker:
            return self.tokenizer.decode(ids).rpartition(marker)[2].lstrip()
        if chat and form and (chat.is_reasoning or form.is_named_in(self._decode_verbatim(ids))):
            return (reply.message or {})["content"]
        # Not `.text`: the harness decodes a reply alone, which can drop its first space.
        return self.tokenizer.decode(ids)

    def _decode_verbatim(self, ids: list[int]) -> str:
        return self.tokenizer.decode(ids, skip_special_tokens=False)

    def _check_pools_cut_nothing(self, length: int, most: int) -> None:
        """Raises if only small pools would cut a request, so that no score depends on memory."""
        if length > most and self.llm.settings["pools_limit_max_len"]:
            raise ValueError(
                f"a request has {length:,} tokens, but the pools hold {self.max_length:,}: raise "
                f"kv_memory, or give max_len={self.max_length} to have such contexts cut"
            )

    def _left_truncated(self, context: list[int], most: int, following: int) -> list[int]:
        self._check_pools_cut_nothing(len(context) + following, most)
        if following >= most:
            raise ValueError(
                f"a continuation or a reply of {following:,} tokens leaves no room for its "
                f"context, as max_len is {self.max_length:,}: raise max_len"
            )
        if len(context) + following > most:
            warn(f"some contexts lose their start, to fit max_len ({self.max_length:,})")
        return context[following - most :]

    def _prepare_generation(
        self, text: str, asked: dict[str, Any]
    ) -> tuple[Question, SamplingParams]:
        given: dict[str, Any] = dict(normalize_gen_kwargs(asked))
        until, max_tokens = given.pop("until"), given.pop("max_gen_toks")
        ids = self.tok_encode(text) or [self.prefix_token_id]
        ids = self._left_truncated(ids, self.max_length, max_tokens)
        if (total := given.pop("max_length", None)) is not None:
            max_tokens = validate.integer("max_length", total, len(ids) + 1) - len(ids)
        params = self.llm.default_params(
            max_tokens=max_tokens,
            stop=[x for x in until if x],
            stop_token_ids=[] if self.eot_token_id is None else [self.eot_token_id],
            seed=random.getrandbits(64),  # The harness seeds this, and its repeats must differ.
            **_sampling_keywords(given),
        )
        return Question(self.llm.check(ids, params), self._reasoning_chat(text)), params

    def _progress_bar(self, label: str, total: int, is_off: bool) -> tqdm:
        return tqdm(desc=label, total=total, unit="request", disable=is_off or self._is_quiet)


def check_rolling(llm: LLM, what: str) -> None:
    """Raises if the policy would not affect a rolling score, which ``what`` names."""
    if llm.settings["acts_after_prompt"]:
        raise ValueError(
            f"this policy acts only after a prompt, so {what} has no score under it: "
            "use a task with prompts, or a TopTokens with an interval"
        )


def _sampling_keywords(given: dict[str, Any]) -> dict[str, Any]:
    """Converts transformers' generation keywords to those of ``SamplingParams``."""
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
    """Yields batches of indices. Equal contexts share a batch, and similar ones are adjacent."""
    batch: list[int] = []
    tokens = 0
    order = sorted((i for i, ids in enumerate(continuations) if ids), key=contexts.__getitem__)
    for context, indices in itertools.groupby(order, key=contexts.__getitem__):
        batch += (sharing := list(indices))
        tokens += len(context) + sum(len(continuations[index]) for index in sharing)
        if tokens >= _TOKENS_AT_ONCE:
            yield batch
            batch, tokens = [], 0
    if batch:
        yield batch
