"""Constraints on a reply, which llguidance turns into a mask of tokens at each step.

llguidance decides only which text may come next. Which ids end a reply differs from request to
request, so it is given an end token that no model draws, and the real ones take that one's bit.
"""

import functools
import json
import math
import re
import threading
from collections.abc import Collection, Mapping
from typing import Annotated, Any, NamedTuple

import numpy as np

from jaxpaged.sampling.params import CONSTRAINTS, SamplingParams
from jaxpaged.sampling.schema.references import Schema, part
from jaxpaged.sampling.schema.rewrite import rewritten

_CACHED_GRAMMARS = 32
_END = "<|end of a constrained reply|>"
# Between two parts of JSON: nothing, a space, or a new line with its indent.
_WHITE_SPACE = r"\x20|\n[\x20\t]{0,32}"
# By default llguidance tokenizes the text that a grammar forces, and allows only those ids. That
# passes it through the tokenizer's normalizer, and reads a special token's name as that token.
_OPTIONS = '%llguidance {"no_forcing": true}'
# llguidance's own limits would end a reply midway with an error, so they are lifted.
# Those in `constraints`, which are checked at the start, take their place.
_LIMITS = ("max_items_in_row", "step_max_items", "step_lexer_fuel", "max_lexer_states")


class Vocabulary:
    """The tokenizer as llguidance holds it. It may have more ids than the model, or fewer."""

    def __init__(self, tokenizer_json: str, vocab_size: int, end_tokens: Collection[int]) -> None:
        import llguidance

        definition = json.loads(tokenizer_json)
        vocab, added = definition["model"]["vocab"], definition.setdefault("added_tokens", [])
        ids = vocab.values() if isinstance(vocab, dict) else range(len(vocab))
        self.end = 1 + max([*ids, *(token["id"] for token in added)])
        flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
        added.append({"id": self.end, "content": _END, "special": True, **flags})
        try:
            self.tokenizer = llguidance.LLTokenizer(json.dumps(definition), eos_token=self.end)
        except ValueError as error:
            raise ValueError(
                f"json_schema, regex and choices cannot work with this tokenizer: {error}"
            ) from None
        self.executor = llguidance.LLExecutor()
        self.size = vocab_size
        self.never_text = (self.end, *end_tokens)

    @functools.cached_property
    def pieces(self) -> list[bytes]:
        """The bytes of each of the model's ids: a special token's name, and none for padding."""
        known = [self.tokenizer.decode_bytes([x]) for x in range(min(self.size, self.end))]
        return known + [b""] * (self.size - len(known))


class Grammar(NamedTuple):
    """A compiled constraint, which replies share."""

    name: str  # The field of `SamplingParams` that it came from.
    vocabulary: Vocabulary
    start: Any  # llguidance's matcher before any token. It is only ever copied.


class GrammarCompiler:
    """Compiles and caches grammars. The checkpoint's ``end_tokens`` never count as their text."""

    def __init__(self, definition: str, vocab_size: int, end_tokens: Collection[int]) -> None:
        self._vocabulary = functools.cache(lambda: Vocabulary(definition, vocab_size, end_tokens))
        self._compile = functools.lru_cache(_CACHED_GRAMMARS)(lambda _salt, *rest: _compile(*rest))
        self._lock = threading.Lock()  # Replies that share a step must share one vocabulary.

    def compile(self, params: SamplingParams, salt: str | None = None) -> Grammar | None:
        """Returns the constraint's grammar. Salts share none, or timing would leak between them."""
        for name in CONSTRAINTS:
            if (constraint := getattr(params, name)) is not None:
                with self._lock:
                    vocabulary = self._vocabulary()
                return self._compile(salt, vocabulary, name, constraint)
        return None


class Matcher:
    """One reply's place in its grammar."""

    in_answer = True  # The grammar's text has begun, or nothing may come before it.
    follows_grammar = True  # The grammar's tokens may come next.
    wants_likeliest = False  # `adjust` needs the model's likeliest token.

    def __init__(self, grammar: Grammar, end_tokens: Collection[int]) -> None:
        self.grammar, self.end_tokens = grammar, end_tokens
        self.state = grammar.start.deep_copy()

    def consume(self, token: int) -> None:
        self.state.consume_token(token)

    def ignores_end(self, token: int) -> bool:
        """Returns whether this end token would be plain text here."""
        return False

    def adjust(self, words: Annotated[np.ndarray, "words"], likeliest: int | None) -> None:
        """Changes the mask to allow what may come before the answer."""

    @property
    def complete(self) -> bool:
        """Whether the text conforms, and nothing can follow it."""
        return self.state.is_stopped() and not self.state.is_error()

    @property
    def error(self) -> ValueError | None:
        if not self.state.is_error():
            return None
        return ValueError(f"the reply cannot go on under {self.grammar.name}: {_cause(self.state)}")


def allowed_tokens(
    matchers: Mapping[int, Matcher], rows: int, likeliest: Mapping[int, int] | None = None
) -> Annotated[np.ndarray, "rows words"]:
    """Returns a bit for each of the model's ids, in uint32 words. A row with no matcher has all.

    ``likeliest`` has the model's own choice for each row whose matcher wants it.
    """
    from llguidance.numpy import fill_next_token_bitmask_par

    [vocabulary] = {matcher.grammar.vocabulary for matcher in matchers.values()}
    known = np.zeros((rows, math.ceil(vocabulary.tokenizer.vocab_size / 32)), np.int32)
    bound = {row: matcher for row, matcher in matchers.items() if matcher.follows_grammar}
    if states := [(matcher.state, row) for row, matcher in bound.items()]:
        fill_next_token_bitmask_par(vocabulary.executor, states, known)

    width = math.ceil(vocabulary.size / 32)
    allowed = np.zeros((rows, max(width, known.shape[1])), np.uint32)
    allowed[:, : known.shape[1]] = known.view(np.uint32)
    allowed[[row not in matchers for row in range(rows)]] = 2**32 - 1
    for row, matcher in bound.items():
        words = allowed[row].data
        may_end = words[vocabulary.end // 32] >> vocabulary.end % 32 & 1
        for token in (*vocabulary.never_text, *matcher.end_tokens):
            if token // 32 < width:
                words[token // 32] &= ~(1 << token % 32)
                words[token // 32] |= (may_end and token in matcher.end_tokens) << token % 32
    for row, matcher in matchers.items():
        if not matcher.in_answer:
            matcher.adjust(allowed[row], (likeliest or {}).get(row))
    return allowed[:, :width]


def _compile(vocabulary: Vocabulary, name: str, constraint: Any) -> Grammar:
    try:
        if name == "json_schema":
            schema = rewritten(json.loads(constraint))
            _check_keys(vocabulary, schema)
            constraint = schema.as_json()
        start = _start(vocabulary, _rule(name, constraint))
        first = int.from_bytes(start.compute_bitmask(), "little")  # It finds an empty language.
        if start.is_error():
            raise ValueError(_cause(start))
        if first == 1 << vocabulary.end:
            raise ValueError("it allows only an empty reply")
    except ValueError as error:
        raise ValueError(f"{name} cannot be used: {error}") from None
    return Grammar(name=name, vocabulary=vocabulary, start=start)


def _start(vocabulary: Vocabulary, rule: str) -> Any:
    from llguidance import LLMatcher, LLParserLimits

    lark = LLMatcher.grammar_from_lark(f"{_OPTIONS}\nstart: {rule}")
    lifted: dict[str, Any] = dict.fromkeys(_LIMITS, 2**31 - 1)
    return LLMatcher(vocabulary.tokenizer, lark, log_level=0, limits=LLParserLimits(**lifted))


def _check_keys(vocabulary: Vocabulary, schema: Schema) -> None:
    """Raises if ``patternProperties`` match no unnamed key: a comma would be a dead end."""
    rules = set()
    for node in schema.nodes():
        if patterns := part(node, "patternProperties", dict):
            named = [*part(node, "properties", dict), *map(str, part(node, "required", list))]
            others = {
                "type": "object",
                "properties": dict.fromkeys(named, False),
                "patternProperties": {x: value is not False for x, value in patterns.items()},
                "additionalProperties": node.get("additionalProperties") is not False,
                "minProperties": 1,
            }
            rules.add(_rule("json_schema", others))
    for rule in rules:
        state = _start(vocabulary, rule)
        if not state.is_error():  # Otherwise llguidance knows, or will refuse the schema itself.
            state.consume_tokens(vocabulary.tokenizer.greedy_tokenize("{ "))
            state.compute_bitmask()
            if state.get_error().startswith("NoExtension"):
                raise ValueError("its patternProperties match no key but those that it names")


def _rule(name: str, constraint: Any) -> str:
    """Returns the constraint in llguidance's dialect of Lark."""
    from llguidance import regex_to_lark

    if name == "choices":
        # As one terminal: the parser has a limit on alternatives, and the lexer has none.
        quoted = " | ".join(json.dumps(choice, ensure_ascii=False) for choice in constraint)
        return "CHOICE\nCHOICE: " + quoted.replace("\x7f", r"\u007f")  # Lark wants DEL escaped.
    if name == "regex":
        return f"/{regex_to_lark(constraint, '')}/" if constraint else '""'
    options = {"x-guidance": {"whitespace_pattern": _WHITE_SPACE}}
    return "%json " + json.dumps(constraint | options)


def _cause(state: Any) -> str:
    """Returns llguidance's error, without its parser's state or the Lark that no user wrote."""
    message = re.split(r"<state>|\n +\d+ \| ", state.get_error())[0].strip()
    message = re.sub(r"^at \d+\(\d+\): ", "", message)
    if message.startswith("NoExtension"):
        return "it is unsatisfiable, or needs text that the tokenizer cannot spell"
    return message if len(message) <= 400 else f"{message[:200]} ... {message[-200:]}"
