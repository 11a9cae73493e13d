"""The kinds of layer that a model can describe to its cache. All are static and hashable."""

import dataclasses
import functools
from collections.abc import Mapping

from jaxpaged import validate
from jaxpaged.cache.groups import Global, Recurrent, Sliding
from jaxpaged.cache.protocols import GroupSpec


@dataclasses.dataclass(frozen=True)
class Rope:
    """The rotary position embedding of a layer's queries and keys.

    Args:
        frequencies: Dim ``i`` rotates with dim ``i + head_dim // 2``, by ``position *
            frequencies[i]`` radians. Any later pairs of dims do not rotate.
        magnitude: A factor on the cosines and sines, as YaRN has.
    """

    frequencies: tuple[float, ...] = dataclasses.field(repr=False)
    magnitude: float = 1.0

    def __post_init__(self) -> None:
        object.__setattr__(self, "frequencies", tuple(map(float, self.frequencies)))


@dataclasses.dataclass(frozen=True)
class LayerSpec:
    """Describes one attention layer to the cache.

    Args:
        q_heads: The number of query heads.
        kv_heads: The number of key and value heads, which must divide ``q_heads``.
        head_dim: The size of each head.
        window: Position ``t`` sees ``t - window + 1`` to ``t``. None makes the layer global.
        rope: How queries and keys are rotated, if they are.
        donor: An earlier layer whose keys and values this one reads. It then has no pool.
        has_sinks: Whether each head's softmax has one more logit, with no value. The layer then
            passes those to ``kv.attend`` as ``sinks``.
    """

    q_heads: int
    kv_heads: int
    head_dim: int
    window: int | None = None
    rope: Rope | None = None
    donor: int | None = None
    has_sinks: bool = False

    def __post_init__(self) -> None:
        if min(self.q_heads, self.kv_heads, self.head_dim) < 1 or self.q_heads % self.kv_heads:
            raise ValueError(f"sizes must be positive, and kv_heads must divide q_heads: {self}")
        if self.window is not None and self.window < 1:
            raise ValueError(f"window must be at least 1, or None for a global layer: {self}")
        if self.rope and len(self.rope.frequencies) > self.head_dim // 2:
            raise ValueError(f"there are more RoPE frequencies than pairs of dims: {self}")

    @functools.cached_property
    def group_spec(self) -> GroupSpec:
        """The kind of layer that it is, which decides what its queries see and its pages keep."""
        return Global() if self.window is None else Sliding(self.window)

    @property
    def group(self) -> str:
        """The name of its group: ``"sliding"``, ``"global"`` or ``"recurrent"``."""
        return self.group_spec.name

    @property
    def has_pages(self) -> bool:
        """Whether it stores keys of its own, which a KV-sharing or a recurrent layer does not."""
        return self.donor is None and self.kv_heads > 0

    @property
    def rotated_dim(self) -> int:
        """How many of a head's dims RoPE turns."""
        return 2 * len(self.rope.frequencies) if self.rope else 0


@dataclasses.dataclass(frozen=True)
class LatentSpec(LayerSpec):
    """Describes a layer of latent attention, which calls ``kv.attend_latent``.

    A page stores one vector a token, which all heads read: the latent, and a rotated part.

    Args:
        q_heads: The number of query heads.
        latent_dim: The size of the latent. It must be even.
        rope: How the rotated part turns. That part has two dims for each frequency.
        window: As in ``LayerSpec``.
    """

    kv_heads: int = dataclasses.field(default=1, init=False, repr=False)
    head_dim: int = dataclasses.field(default=0, init=False, repr=False)
    donor: int | None = dataclasses.field(default=None, init=False, repr=False)
    has_sinks: bool = dataclasses.field(default=False, init=False, repr=False)
    latent_dim: int = dataclasses.field(kw_only=True)

    def __post_init__(self) -> None:
        if validate.integer("latent_dim", self.latent_dim) % 2:
            raise ValueError(f"latent_dim must be even: {self}")
        object.__setattr__(self, "head_dim", self.latent_dim + self.rotated_dim)
        super().__post_init__()


@dataclasses.dataclass(frozen=True)
class RecurrentSpec(LayerSpec):
    """Describes a layer that carries a state of fixed size, and has no keys, values or heads.

    Args:
        state: The shape of each float32 array of one sequence's state, by name. All start as
            zeros. In every step the layer advances each once, with ``kv.convolve``,
            ``kv.delta_rule`` or ``kv.recur``.
    """

    q_heads: int = dataclasses.field(default=0, init=False, repr=False)
    kv_heads: int = dataclasses.field(default=0, init=False, repr=False)
    head_dim: int = dataclasses.field(default=0, init=False, repr=False)
    window: int | None = dataclasses.field(default=None, init=False, repr=False)
    rope: Rope | None = dataclasses.field(default=None, init=False, repr=False)
    donor: int | None = dataclasses.field(default=None, init=False, repr=False)
    has_sinks: bool = dataclasses.field(default=False, init=False, repr=False)
    state: Mapping[str, tuple[int, ...]] = dataclasses.field(default_factory=dict, hash=False)

    def __post_init__(self) -> None:
        validate.instance("state", self.state, Mapping, "a dict from names to shapes")
        if not self.state or not all(isinstance(x, str) and x.isidentifier() for x in self.state):
            raise ValueError(f"state must name each of its arrays by an identifier: {self}")
        shapes = {
            name: tuple(
                validate.integer(f"each size of the state {name}", size)
                for size in validate.sequence(f"the shape of the state {name}", shape)
            )
            for name, shape in sorted(self.state.items())
        }
        object.__setattr__(self, "state", shapes)

    @functools.cached_property
    def group_spec(self) -> GroupSpec:
        """The kind of layer that it is."""
        return Recurrent()
