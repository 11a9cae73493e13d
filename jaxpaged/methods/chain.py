"""Several methods as one."""

import dataclasses

from jaxpaged import validate
from jaxpaged.cache.protocols import Method, Step


@dataclasses.dataclass(frozen=True, init=False, repr=False)
class Chain(Method):
    """Applies methods one after another, so each sees what the last has left.

    As a retention, each acts when its own ``interval`` says. Those that are numbers must be equal.
    """

    methods: tuple[Method, ...]

    def __init__(self, *methods: Method) -> None:
        if not methods:
            raise ValueError("a Chain needs at least one method")
        for method in methods:
            validate.instance(
                "each part of a Chain", method, Method, "a method, such as a TopTokens"
            )
        object.__setattr__(self, "methods", methods)

    @property
    def steps(self) -> tuple[Step, ...]:
        return tuple(step for method in self.methods for step in method.steps)

    def __repr__(self) -> str:
        return f"Chain({', '.join(map(repr, self.methods))})"
