"""What tokenizer_config.json, and the older files of tokens, say about a tokenizer."""

from typing import Any

from jaxpaged import validate
from jaxpaged.io.definitions import MATCHING_FLAGS, Json
from jaxpaged.io.hf.files import Files, damaged
from jaxpaged.models.settings import MAX_VOCAB, Settings

_LISTED = "added_tokens_decoder"


class TokenizerConfig:
    """A tokenizer's settings. ``roles`` maps names such as ``eos_token`` to a token or None."""

    def __init__(self, files: Files) -> None:
        self._files = files
        self.values = named = files.json("tokenizer_config.json")
        # Configs that list their added tokens came after that map, and win over it.
        if _LISTED not in self.values:
            named = self.values | files.json("special_tokens_map.json")
        elif "eos_token" not in self.values:
            named = files.json("special_tokens_map.json") | self.values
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
        try:
            listed = Settings(self.values).section(_LISTED)
            tokens = {int(key): _checked(listed.section(key)) for key in listed.values}
        except ValueError as error:
            raise damaged(f"{self._files.name}/tokenizer_config.json", error) from error
        return dict(sorted(tokens.items()))

    def slow_tokens(self) -> dict[int, Json]:
        """Returns the tokens of a slow tokenizer's added_tokens.json, by rising id."""
        s = Settings(self._files.json("added_tokens.json"))
        try:
            ids = {s.size(token, least=0, most=MAX_VOCAB): token for token in s.values}
        except ValueError as error:
            raise damaged(f"{self._files.name}/added_tokens.json", error) from error
        flags = {x: {"special": True} for x in self.special}
        return {index: {"content": x, **flags.get(x, {})} for index, x in sorted(ids.items())}


def _content(token: Any) -> str | None:
    content = token.get("content") if isinstance(token, dict) else token
    return content if isinstance(content, str) else None


def _checked(token: Settings) -> Json:
    flags = {x: token.flag(x) for x in (*MATCHING_FLAGS, "special") if token.has(x)}
    return {"content": token.get("content", None, validate.text), **flags}
