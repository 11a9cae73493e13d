"""What a sweep compares: the full cache and each method at each ``keep``, in each format."""

import collections
import contextlib
import dataclasses
import math
import numbers
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from jaxpaged import method_text, validate
from jaxpaged.api.identity import digest, example_probes, lossy_methods
from jaxpaged.cache.pools import KvDtype, resolve_format
from jaxpaged.cache.protocols import Method, PoolFormat, Retention, SparseAttention
from jaxpaged.sweeps.model_facts import ModelFacts

FULL_CACHE = "full cache"

Keep = int | float
Policy = Method | Retention | SparseAttention | Mapping[str, Any]
MethodLike = str | Callable[[Keep], Policy] | Policy
Methods = MethodLike | Sequence[MethodLike] | Mapping[str, MethodLike]
KvDtypes = KvDtype | Iterable[KvDtype]

_POLICIES = Method, Retention, SparseAttention, Mapping


@dataclasses.dataclass(frozen=True, eq=False)
class Variant:
    """One method at one ``keep``, which is None for a method that takes none."""

    name: str
    keep: Keep | None
    policy: Policy | None  # None keeps every token.
    pool_format: PoolFormat | None = None  # None is that of the sweep's own engine.

    @property
    def label(self) -> str:
        takes_keep = self.policy is not None and self.keep is not None
        return f"{self.name} at keep {self.keep}" if takes_keep else self.name

    @property
    def edit(self) -> Method | None:
        """Its method, if that acts once on a computed context, which it can then share."""
        if isinstance(x := self.policy, Method) and all(y.interval == "prompt" for y in x.steps):
            return x
        return None

    @property
    def acts_while_growing(self) -> bool:
        """Whether its method is a setting of an engine, and so cannot share a context."""
        return self.policy is not None and self.edit is None

    @property
    def engine(self) -> Hashable:
        """What the variants that run on one engine have in common. None is the sweep's own."""
        return self if self.acts_while_growing else self.pool_format

    @property
    def engine_settings(self) -> dict[str, Any]:
        """The keywords in which that engine differs from the sweep's own."""
        return self.settings if self.acts_while_growing else {"kv_dtype": self.pool_format}

    @property
    def settings(self) -> dict[str, Any]:
        """The keywords of an ``LLM`` that applies it."""
        keyword = "sparse" if isinstance(self.policy, SparseAttention) else "retention"
        given = {keyword: self.policy, "kv_dtype": self.pool_format}
        return {name: value for name, value in given.items() if value is not None}

    def versions(self, facts: ModelFacts, lengths: Iterable[int]) -> dict[str, str]:
        """Returns a digest of what it computes, by length. Raises if it works at none of them."""
        found, failure = {}, None
        for length in lengths:
            try:
                self._check_probes_fit(facts, length)
                cache = facts.cache_under(**self.settings)
                lossy = lossy_methods(cache, facts.tokenizer, length)
                lossy.pop("page_size", None)  # It is among the model's settings.
                exact = [repr(x) for x in cache.policies.values() if not x.interval]
                found[str(length)] = digest([lossy, exact if self.acts_while_growing else []])
            except Exception as error:  # A user's function may fail in any way.
                failure = error
        if failure and not found:
            raise ValueError(f"the method {self.label} fails: {described(failure)}") from failure
        return found

    def _check_probes_fit(self, facts: ModelFacts, length: int) -> None:
        for step in getattr(self.policy, "steps", ()):
            probes = example_probes(step, facts.spec, facts.tokenizer, length)
            most = max((len(x.token_ids) for x in probes), default=0)
            if length + most > facts.max_len:
                raise ValueError(
                    f"its probe of {most:,} tokens follows a context of {length:,}, but "
                    f"{facts.length_limit}: lower the length, or shorten the probe"
                )


def described(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}"


def variants_of(
    methods: Methods, keeps: Keep | Iterable[Keep], kv_dtypes: KvDtypes = ()
) -> list[Variant]:
    """Returns the full cache and each method at each keep, and then all again in each format."""
    plain = _in_own_format(methods, keeps)
    is_many = isinstance(kv_dtypes, Iterable) and not isinstance(kv_dtypes, str | Mapping)
    listed: Any = kv_dtypes if is_many else [kv_dtypes]
    variants = plain + [
        dataclasses.replace(x, name=f"{x.name} in {name}", pool_format=pool_format)
        for name, pool_format in {x.name: x for x in map(resolve_format, listed)}.items()
        for x in plain
    ]
    if clashes := {x.name for x in plain} & {x.name for x in variants[len(plain) :]}:
        raise ValueError(f"a method cannot be named {min(clashes)!r}, as another is in that format")
    return variants


def _in_own_format(methods: Methods, keeps: Keep | Iterable[Keep]) -> list[Variant]:
    given = keeps if isinstance(keeps, Iterable) and not isinstance(keeps, str) else [keeps]
    if not (checked := list(dict.fromkeys(map(_checked_keep, given)))):
        raise ValueError("there is no keep: give at least one, such as 0.25")
    variants = [Variant(FULL_CACHE, 1, None)]
    for name, method in _named(methods).items():
        if name == FULL_CACHE:
            raise ValueError(f"a method cannot be named {name!r}, which always runs too")
        try:
            variants += _at_each_keep(name, method, checked)
        except Exception as error:  # As a user's function may raise.
            cause = error if isinstance(error, TypeError | ValueError) else described(error)
            raise ValueError(f"the method {name!r:.200} cannot be made: {cause}") from error
    return variants


def _checked_keep(keep: Any) -> Keep:
    keep = validate.scalar(keep)
    number = validate.number("keep", keep, least=-math.inf)
    return int(keep) if isinstance(keep, numbers.Integral) else number  # An integer is a count.


def _named(methods: Methods) -> dict[str, MethodLike]:
    if isinstance(methods, Mapping):
        return {validate.text("a method's name", name): x for name, x in methods.items()}
    named: dict[str, MethodLike] = {}
    uses = collections.Counter[str]()
    listed: Any = methods if isinstance(methods, list | tuple | Iterator) else [methods]
    for method in listed:
        if isinstance(method, str):
            named[method.strip()] = method
            continue
        name = getattr(method, "__name__", type(method).__name__).strip("<>")
        uses[name] += 1
        named[f"{name} {uses[name]}" if uses[name] > 1 else name] = method
    return named


def _made(method: Callable[[Keep], Any], keep: Keep) -> Any:
    if keep == 1:  # That is everything if the method takes shares, and otherwise a count.
        with contextlib.suppress(TypeError, ValueError):
            return method(1.0)
        return method(1)
    return method(keep)


def _at_each_keep(name: str, method: Any, keeps: list[Keep]) -> Iterator[Variant]:
    if isinstance(text := method, str):
        if method_text.uses_keep(text):
            yield from _at_each_keep(name, lambda keep: method_text.parse(text, keep), keeps)
            return
        method = method_text.parse(text)
    if isinstance(method, _POLICIES):
        yield Variant(name, None, method)
        return
    hint = "if it is a score, write TopTokens(keep, score)"
    for keep in keeps:
        try:
            policy = _made(method, keep)
        except AttributeError as error:  # As a score raises, when it takes the number for tokens.
            raise TypeError(f"{error}. It was called with a keep: {hint}") from error
        if not isinstance(policy, _POLICIES):
            raise TypeError(f"it gives {policy!r:.80}, which is not a method: {hint}")
        yield Variant(name, keep, policy)
