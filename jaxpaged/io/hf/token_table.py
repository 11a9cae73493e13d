"""The tokens of a tokenizer.json, to which the files beside it may add."""

from collections.abc import Mapping
from typing import Any

from jaxpaged.io.definitions import MATCHING_FLAGS, Json, added_token


class TokenTable:
    """Looks tokens up in ``parts``, a parsed tokenizer.json, and changes them there."""

    def __init__(self, parts: Json) -> None:
        self._parts = parts
        try:
            vocab = parts["model"]["vocab"]
            if not isinstance(vocab, dict):  # A Unigram model lists pieces with their scores.
                vocab = {piece: index for index, (piece, _) in enumerate(vocab)}
            self.added: dict[str, Json] = {x["content"]: x for x in parts.get("added_tokens") or ()}
            self.ids: dict[str, int] = vocab | {k: x["id"] for k, x in self.added.items()}
            self.tokens = {index: token for token, index in self.ids.items()}
        except (KeyError, TypeError) as error:
            raise ValueError(f"not a tokenizer definition: {error!r}") from error
        self._ordinary = vocab
        self.is_changed = False

    def add(self, index: int, token: Mapping[str, Any]) -> bool:
        """Gives a token this id and its flags. Returns False if the id or the token is taken."""
        content = token["content"]
        is_next = index not in self.tokens and index - 1 in self.tokens
        if not (self.ids[content] == index if content in self.ids else is_next):
            return False
        old = self.added.get(content)
        flags = {x: token[x] for x in (*MATCHING_FLAGS, "special") if x in token}
        new = (old or added_token(index, content, special=False)) | flags
        if new != old:
            self.added[content], self.ids[content], self.tokens[index] = new, index, content
            self.is_changed = True
        return True

    def rename(self, index: int, content: str) -> None:
        """Renames an added token, such as a reserved one, unless the new name is in use."""
        old = self.tokens.get(index, "")
        if old not in self.added or content in self.ids:
            return
        if old in self._ordinary:
            self._ordinary[content] = self._ordinary.pop(old)
        self.added[content] = self.added.pop(old) | {"content": content}
        self.ids[content], self.tokens[index] = self.ids.pop(old), content
        self.is_changed = True

    def to_json(self) -> Json:
        """Returns the whole tokenizer.json, with the changes."""
        return self._parts | {"added_tokens": sorted(self.added.values(), key=lambda x: x["id"])}
