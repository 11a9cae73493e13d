"""Compares the hub id of an adapter's base with the one that the user gave."""

import os
import re

_HUB_ID = re.compile(r"(\w[\w.-]*)/(\w[\w.-]*)(?::.*|/.*\.gguf)?", re.IGNORECASE)
_PACKAGINGS = (
    r"gguf|hf|mlx|mtp|bnb|awq|gptq|hqq|exl\d|auto-?round|quanti[sz]ed|i1|imat(rix)?",
    r"(ud-)?[it]?q\d[\w-]*|\d+-?bits?|\d+(\.\d+)?bpw|gs?(32|64|128)|b?fp?(16|32)|nf4",
    r"(int[2-8]|(nv|mx)?fp[468]|w\d+a(fp)?\d+)([-_](dynamic|static|block|e\dm\d))*",
)
_PACKAGING = re.compile(rf"(?<![a-z\d])({'|'.join(_PACKAGINGS)})(?![a-z\d])")
# A copy's name may have or lack these, whoever publishes it.
_MAKERS = {"google", "huggingfacetb", "meta", "mistralai", "unsloth"}


def are_different_models(*names: str) -> bool:
    """Returns whether two hub ids differ in more than publisher and quantisation.

    A local path never differs, since a copy may have any name.
    """
    ids = [x for x in map(_HUB_ID.fullmatch, names) if x and not os.path.exists(x[0])]
    # Those who publish a copy often put the first owner's name in it, or their own.
    owners = {word for x in ids for word in _words(x[1]) if word.isalpha()}
    return len({_words(x[2]) - owners - _MAKERS for x in ids}) > 1


def _words(name: str) -> frozenset[str]:
    return frozenset(re.findall(r"[a-z]+|\d+(?:\.\d+)?", _PACKAGING.sub("", name.lower())))
