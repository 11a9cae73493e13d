"""Finds a GGUF on the hub, by ``owner/repo:Q4_K_M`` or ``owner/repo/path/file.gguf``."""

import re
import shlex
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from jaxpaged.errors import CheckpointError
from jaxpaged.io.hf.files import Files

if TYPE_CHECKING:
    from jaxpaged.io.hf.hub import HubRepo

_NAME = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?::([\w.-]*)|((?:/[^/\\.][^/\\]*)+\.gguf))", re.I)
_PART = re.compile(r"-\d{5}(?=-of-(\d{5})\.gguf$)", re.I)
_TAG = re.compile(r"(?<![a-z\d])(?:[it]?q\d|b?f16|fp?32|fp16|mxfp4)\w*", re.I)
_DRAFTS = "mtp|dflash|dspark|eagle3|draft"  # Small models that guess ahead for the real one.
# Vision towers, calibration, and what a name's start or its folder shows to be a draft.
_NOT_A_MODEL = re.compile(rf"mmproj|(^|/)(imatrix[^/]*$|({_DRAFTS})([-_.][^/]*$|/))", re.I)
_MAY_BE_DRAFT = re.compile(rf"(?<![a-z\d])({_DRAFTS})(?![a-z\d])", re.I)
_DYNAMIC = r"(?<![a-z\d])UD[-_.]"  # Unsloth's UD-Q4_K_M has other weights than Q4_K_M.
_VARIANTS = {"ud", "i1", "imat", "imatrix", "qat"}  # So do these, wherever they stand in a name.


class HubGGUF(NamedTuple):
    """A GGUF on the hub, named by either a tag or a file."""

    repo_id: str
    tag: str | None
    file: str | None

    def fetch(self, revision: str | None, download: bool) -> Path:
        """Downloads every part, and returns the first one's path in the cache."""
        from jaxpaged.io.hf.hub import HubRepo  # huggingface_hub is slow to import

        repo = HubRepo(self.repo_id, revision)
        parts = split_names(self.file or self._tagged_file(repo))
        if not all(map(repo.is_cached, parts)):
            if not download:
                pinned = ["--revision", revision] if revision else []
                command = shlex.join(["hf", "download", self.repo_id, *parts, *pinned])
                raise CheckpointError(
                    f"{parts[0]} is not in the cache, and this reads no weights from the hub: run "
                    f"`{command}` first, or give the safetensors model with int8 or int4 weights"
                )
            repo.try_listing()  # The cached list keeps other tags from taking this file offline.
        first, *_ = [self._require(repo, part) for part in parts]
        return first

    def _tagged_file(self, repo: "HubRepo") -> str:
        try:
            names = repo.list_files()
        except CheckpointError:
            # No other file can beat an exact fit, so it stands without the hub's list.
            cached = [x for x in _models(repo.cached_names()) if not _MAY_BE_DRAFT.search(x)]
            if len(exact := self._fits(cached, exactly=True)) != 1:
                raise
            return exact[0]
        choices = _models(names)
        # Where every file has such a word, it is a part of the model's name.
        choices = [x for x in choices if not _MAY_BE_DRAFT.search(x)] or choices
        found = self._fits(choices, exactly=True) or self._fits(choices, exactly=False)
        if not found:
            raise CheckpointError(f"{self.repo_id} has no tag {self.tag!r}: {_on_offer(names)}")
        if len(found) > 1:
            raise CheckpointError(
                f"the tag {self.tag} fits several files of {self.repo_id}: give one of "
                + ", ".join(f"{self.repo_id}/{name}" for name in found)
            )
        return found[0]

    def _fits(self, names: Iterable[str], exactly: bool) -> list[str]:
        """Returns the names with this tag. Q4_K is not Q4_K_M, and x-F16-Q8_0 is only Q8_0."""
        if not self.tag:
            return []
        tag = re.escape(self.tag)
        is_last = rf"(?!.*{_TAG.pattern})" if _TAG.search(self.tag) else ""
        fits = re.compile(rf"(?<![a-z\d]){tag}(?=[-./]){is_last}", re.I).search
        found = (match for name in names if (match := fits(name)))
        return [x.string for x in found if not (exactly and self._is_variant(x))]

    def _is_variant(self, tag: re.Match[str]) -> bool:
        """Returns whether the name qualifies its tag with a word that was not asked for."""
        name = _PART.sub("", tag.string)
        after = name[tag.end() :].rpartition(tag[0])[2]  # A folder may have the tag too.
        suffix = "" if "/" in after else re.sub(r"(-of-\d{5})?\.gguf$", "", after, flags=re.I)
        asked = _words(f"{self.repo_id} {self.tag}")
        return bool((_words(suffix) | (_words(name) & _VARIANTS)) - asked)

    def _require(self, repo: "HubRepo", part: str) -> Path:
        # A name that ends in .gguf may well be a mistyped local path.
        here = f"there is no file {self.repo_id}/{self.file} here, and " if self.file else ""
        try:
            if path := repo.fetch(part):
                return path
        except CheckpointError as error:
            raise CheckpointError(f"{here}{error}") from error
        offered = _on_offer(repo.listing or repo.cached_names())
        raise CheckpointError(f"{self.repo_id} has no file {part}: {offered}")


def parse(name: str) -> HubGGUF | None:
    """Returns the GGUF that a name stands for, or None if it has neither form."""
    match = _NAME.fullmatch(name)
    return HubGGUF(match[1], match[2], match[3] and match[3][1:]) if match else None


def _models(names: Iterable[str]) -> list[str]:
    """Returns the language models among a repository's files, each by its first part."""
    ggufs = (x for x in names if x.lower().endswith(".gguf") and not _NOT_A_MODEL.search(x))
    return sorted({_PART.sub("-00001", name) for name in ggufs})


def check_not_only_ggufs(files: Files) -> None:
    """Raises with the tags to choose from, if a repository's only weights are GGUF files."""
    if files.hub is None:
        return
    files.hub.try_listing()
    repo_id, names = files.name, files.hub.listing or []
    find_tags = re.compile(rf"(?:{_DYNAMIC})?{_TAG.pattern}", re.I).findall
    choices = {
        f"{repo_id}:{tags[-1].upper()}" if (tags := find_tags(name)) else f"{repo_id}/{name}"
        for name in _models(names)
    }
    if choices and not any(name.endswith(".safetensors") for name in names):
        offered = ", ".join(sorted(choices))
        raise CheckpointError(f"{repo_id} holds only GGUF files: give one of {offered}")


def _words(name: str) -> set[str]:
    return set(re.findall(r"[a-z\d]+", name.lower()))


def split_names(name: str) -> list[str]:
    """Returns the names of all the parts of a split GGUF, given that of any one."""
    if not (match := _PART.search(name)):
        return [name]
    return [_PART.sub(f"-{index + 1:05}", name) for index in range(int(match[1]))] or [name]


def _on_offer(names: Iterable[str]) -> str:
    if found := _models(names):
        return f"its GGUF files are {', '.join(found)}"
    return "check the name, since it lists no GGUF file"
