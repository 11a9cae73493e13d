"""Reads the files beside a tokenizer.json: its config, chat templates and older vocabularies."""

from typing import Any

from jaxpaged import validate
from jaxpaged.io.definitions import MATCHING_FLAGS, Json
from jaxpaged.io.hf.files import Files, as_damage, blaming
from jaxpaged.models.settings import MAX_VOCAB, Settings

_LISTED, _TOKENS_MAP = "added_tokens_decoder", "special_tokens_map.json"
# In order of precedence. The last two are a multimodal model's, and may be all that it has.
_TEMPLATE_FILES = ("tokenizer_config.json", "chat_template.json", "processor_config.json")
_PIECES, _TEXT = 1, 1  # Field numbers, in a SentencePiece model and in each of its pieces.


class TokenizerConfig:
    """A tokenizer's settings. ``roles`` maps names such as ``eos_token`` to a token or None."""

    def __init__(self, files: Files) -> None:
        self._files = files
        self.values = named = files.json("tokenizer_config.json")
        # Configs that list their added tokens came after that map, and win over it.
        if "eos_token" not in self.values and _LISTED in self.values:
            named = files.json(_TOKENS_MAP) | self.values
        elif _LISTED not in self.values:
            # transformers writes the two together, so a config with an end token repeats the map.
            is_spared = "eos_token" in self.values and files.cannot_tell(_TOKENS_MAP)
            named = self.values | ({} if is_spared else files.json(_TOKENS_MAP))
        extra = named.get("extra_special_tokens") or named.get("additional_special_tokens")
        if isinstance(extra, dict):
            named, extra = named | extra, None
        self.roles = {
            name: _content(token)
            for name, token in named.items()
            if name.endswith("_token") and (token is None or _content(token) is not None)
        }
        others = map(_content, extra) if isinstance(extra, list) else ()
        self.special = [x for x in dict.fromkeys([*self.roles.values(), *others]) if x]

    def listed_tokens(self) -> dict[int, Json]:
        """Returns the added tokens by rising id, each with its content and any flags."""
        with as_damage(f"{self._files.name}/tokenizer_config.json"):
            listed = Settings(self.values).section(_LISTED)
            tokens = {int(key): _checked(listed.section(key)) for key in listed.values}
        return dict(sorted(tokens.items()))

    def slow_tokens(self) -> dict[int, Json]:
        """Returns the tokens of a slow tokenizer's added_tokens.json, by id."""
        ids = _read_ids(self._files, "added_tokens.json")
        flags = {x: {"special": True} for x in self.special}
        return {index: {"content": x, **flags.get(x, {})} for x, index in ids.items()}


def _content(token: Any) -> str | None:
    content = token.get("content") if isinstance(token, dict) else token
    return content if isinstance(content, str) else None


def _checked(token: Settings) -> Json:
    flags = {x: token.flag(x) for x in (*MATCHING_FLAGS, "special") if token.has(x)}
    return {"content": token.get("content", None, validate.text), **flags}


def _read_ids(files: Files, name: str) -> dict[str, int]:
    s = Settings(files.json(name))
    with as_damage(f"{files.name}/{name}"):
        return {token: s.size(token, least=0, most=MAX_VOCAB) for token in s.values}


def slow_vocabulary(files: Files) -> tuple[str, dict[str, int]] | None:
    """Returns the name of a slow tokenizer's vocabulary file and its ids, or None without one."""
    if ids := _read_ids(files, "vocab.json"):
        return "vocab.json", ids
    if not (path := files.find("tokenizer.model")):
        return None
    from google.protobuf import empty_pb2, message, unknown_fields  # It is slow to import.

    def fields(data: bytes, number: int) -> list[bytes]:
        found = unknown_fields.UnknownFieldSet(empty_pb2.Empty.FromString(data))
        return [field.data for field in found if field.field_number == number]

    problem, remedy = f"{path} is no SentencePiece model", "download it again"
    with blaming(problem, remedy, message.DecodeError, AttributeError, IndexError, TypeError):
        pieces = [fields(x, _TEXT)[0].decode() for x in fields(path.read_bytes(), _PIECES)]
    return "tokenizer.model", {piece: index for index, piece in enumerate(pieces)}


def read_templates(files: Files, has_base: bool) -> tuple[str | None, str | None]:
    """Returns the default template, and the one that replaces it when there are tools."""
    if default := files.text("chat_template.jinja"):
        return default, files.text("additional_chat_templates/tool_use.jinja")
    for name in _TEMPLATE_FILES:
        if name in _TEMPLATE_FILES[1:] and not has_base and files.cannot_tell(name):
            continue  # With no template a chat is refused, unless a base's would take its place.
        found = files.json(name).get("chat_template")
        if isinstance(found, list):
            found = {str(x.get("name")): x.get("template") for x in found if isinstance(x, dict)}
        named = found if isinstance(found, dict) else {"default": found}
        s = Settings(named, path="chat_template.")
        with as_damage(f"{files.name}/{name}"):
            if any(templates := (s.text("default"), s.text("tool_use"))):
                return templates
    return None, None
