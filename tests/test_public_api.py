"""What a release promises. After adding to it: python -m tests.test_public_api"""

import argparse
import dataclasses
import enum
import inspect

import jaxpaged
import jaxpaged.lm_eval
import pallas_kernels
from jaxpaged.api.masks import KeptTokens
from jaxpaged.api.outputs import Likelihood, Stats
from jaxpaged.cache.attending import Attending
from jaxpaged.cache.reading import Resident
from jaxpaged.cli import make_parser
from jaxpaged.models.text import TextAssets
from jaxpaged.text.tokenizer import TextStream, Tokenizer
from tests.support import DATA

PACKAGES = jaxpaged, jaxpaged.lm_eval, pallas_kernels
RECORD = DATA / "public_api.txt"
# Users meet these, but never name them.
RETURNED = [Attending, Likelihood, Resident, Stats, TextAssets, TextStream, Tokenizer]
NOT_CONSTRUCTED = {"Chunk", "Context", "DenseKV", "PagedKV", "Pages", "Tokens"}
NOT_CONSTRUCTED |= {x.__name__ for x in RETURNED}
INTERNAL = {
    "Attending": {"attended", "check_complete", "replace", "spec"},
    "Chain": {"steps"},
    "Chunk": {"replace"},
    "Threshold": {"kept_limits", "select"},
    "DenseKV": {"keys", "max_len", "replace", "values"},
    # The harness's protocol, which changes as it does.
    "JaxPagedLM": {*vars(jaxpaged.lm_eval.JaxPagedLM)},
    "KVSpec": {"bank", "banks", "compressed_shape", "groups", "has_head", "heads_shape"}
    | {"model_shape", "origins_bank", "owner", "owners", "pool_index", "ropes"},
    "LayerSpec": {"group_spec"},
    "Pages": {"replace"},
    "PagedKV": {"compression", "origins", "pool_format", "pools", "replace", "ropes"}
    | {"sparse", "summaries", "table"},
    "Quest": {"choose", "layers", "summarise"},
    "SamplingParams": {"constrained"},
    "Tokenizer": {"has_text"},
    "Tokens": {"replace"},
    "TopTokens": {"keeping_at_least", "kept_limits", "select"},
}


def parameters(name, function):
    for index, x in enumerate(inspect.signature(function).parameters.values()):
        place = "keyword" if x.kind is x.KEYWORD_ONLY else f"position {index}"
        if not x.name.startswith("_"):
            yield f"{name}({x.name}) {place}, " + (
                "required" if x.default is x.empty else repr(x.default)
            )


def describe(name, thing):
    yield name
    if isinstance(thing, enum.EnumType):
        yield from (f"{name}.{member.name} = {member.value}" for member in thing)
    elif inspect.isclass(thing):
        if thing.__name__ not in NOT_CONSTRUCTED and not issubclass(thing, Exception):
            yield from parameters(name, thing)
        fields = (
            [x.name for x in dataclasses.fields(thing)] if dataclasses.is_dataclass(thing) else []
        )
        for member in {*vars(thing), *fields} - INTERNAL.get(thing.__name__, set()):
            if not member.startswith("_"):
                yield from describe(f"{name}.{member}", getattr(thing, member, None))
        if thing is jaxpaged.Context:  # An array that can be called.
            yield from parameters(f"{name}.kept", KeptTokens.__call__)
    elif inspect.ismodule(thing):
        for member in getattr(thing, "__all__", ()):
            yield from describe(f"{name}.{member}", getattr(thing, member))
    elif inspect.isfunction(thing) or inspect.ismethod(thing):
        yield from parameters(name, thing)


def public_api():
    for package in PACKAGES:
        for name in package.__all__:
            yield from describe(f"{package.__name__}.{name}", getattr(package, name))
    for returned in RETURNED:
        yield from describe(returned.__name__, returned)
    [commands] = (x for x in make_parser()._actions if isinstance(x, argparse._SubParsersAction))
    for name, command in commands.choices.items():
        for action in command._actions:
            yield from (f"$ jaxpaged {name} {x}" for x in action.option_strings or [action.metavar])


def test_nothing_that_was_released_has_changed():
    assert set(RECORD.read_text().splitlines()) - set(public_api()) == set()


def test_nothing_is_exported_by_accident():
    assert set(public_api()) - set(RECORD.read_text().splitlines()) == set()


def test_every_public_name_has_help():
    undocumented = []
    things = [getattr(x, name) for x in (*PACKAGES, jaxpaged.scores) for name in x.__all__]
    for thing in [*things, *RETURNED]:
        own = vars(thing) if inspect.isclass(thing) else {}
        for name in own.keys() - INTERNAL.get(thing.__name__, set()):
            member = getattr(thing, name, None)
            is_code = inspect.isroutine(member) or isinstance(member, property)
            if is_code and not name.startswith("_") and not inspect.getdoc(member):
                undocumented.append(f"{thing.__name__}.{name}")
        if (thing.__doc__ or f"{thing.__name__}(").startswith(f"{thing.__name__}("):
            undocumented.append(thing.__name__)  # A dataclass makes up that one.
    assert undocumented == []


if __name__ == "__main__":  # It only adds, so a break has to be made by hand.
    lines = {*public_api(), *RECORD.read_text().splitlines()}
    RECORD.write_text("".join(f"{line}\n" for line in sorted(lines)))
