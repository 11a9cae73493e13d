"""What a model asks of its cache. All of it is static and hashable."""

import dataclasses
import math

import jax
from jax.sharding import AbstractMesh, Mesh

from jaxpaged.device import machine
from jaxpaged.device.sharding import AXIS, devices

SLIDING, GLOBAL = "sliding", "global"


@dataclasses.dataclass(frozen=True)
class Rope:
    """Dim ``i`` rotates with dim ``i + head_dim // 2`` by ``position * frequencies[i]``.

    Pairs beyond ``frequencies`` do not rotate. ``magnitude`` scales cos and sin, as YaRN does.
    """

    frequencies: tuple[float, ...] = dataclasses.field(repr=False)
    magnitude: float = 1.0

    def __post_init__(self) -> None:
        object.__setattr__(self, "frequencies", tuple(map(float, self.frequencies)))


@dataclasses.dataclass(frozen=True)
class LayerSpec:
    """One attention layer.

    With a ``window``, position ``t`` sees ``t - window + 1 .. t``: its own key counts.
    A layer with a ``donor`` reads that earlier layer's keys and values, and takes no pool.
    """

    q_heads: int
    kv_heads: int
    head_dim: int
    window: int | None = None
    rope: Rope | None = None
    donor: int | None = None

    def __post_init__(self) -> None:
        if min(self.q_heads, self.kv_heads, self.head_dim) < 1 or self.q_heads % self.kv_heads:
            raise ValueError(f"sizes must be positive, and kv_heads must divide q_heads: {self}")
        if self.window is not None and self.window < 1:
            raise ValueError(f"window must be at least 1, or None for a global layer: {self}")
        if self.rope and len(self.rope.frequencies) > self.head_dim // 2:
            raise ValueError(f"there are more RoPE frequencies than pairs of dims: {self}")

    @property
    def group(self) -> str:
        return GLOBAL if self.window is None else SLIDING


@dataclasses.dataclass(frozen=True)
class KVSpec:
    """A model's attention layers, the ids that it accepts and the positions that it knows."""

    layers: tuple[LayerSpec, ...]
    vocab_size: int
    max_positions: int
    mesh: Mesh | None = None  # Its "model" axis splits the heads.

    def __post_init__(self) -> None:
        object.__setattr__(self, "layers", tuple(self.layers))
        if not self.layers:
            raise ValueError("a KVSpec needs at least one layer")
        windows = {layer.window for layer in self.layers} - {None}
        if len(windows) > 1:
            raise ValueError(f"sliding layers share pages, so they need one window: got {windows}")
        for index, layer in enumerate(self.layers):
            if layer.donor is not None and not (
                0 <= layer.donor < index
                and self.layers[layer.donor] == dataclasses.replace(layer, donor=None)
            ):
                raise ValueError(
                    f"layer {index} borrows from layer {layer.donor}, which must be an earlier "
                    "layer of the same shape with a pool of its own"
                )

        if self.mesh is not None:
            object.__setattr__(self, "mesh", self._checked_mesh(self.mesh))

    def _checked_mesh(self, mesh: Mesh) -> Mesh:
        if not isinstance(mesh, Mesh | AbstractMesh):
            raise TypeError(f"mesh must be a jax.sharding.Mesh, not {type(mesh).__name__}")
        heads = math.gcd(*(layer.q_heads for layer in self.layers))
        if AXIS not in mesh.shape or heads % devices(mesh):
            sizes = ", ".join(str(size) for size in range(1, heads + 1) if heads % size == 0)
            raise ValueError(
                f"the mesh is {dict(mesh.shape)}, but needs a {AXIS!r} axis that divides "
                f"the {heads} query heads: its size can be {sizes}"
            )
        hosts = {x.process_index for x in mesh.devices.flat} if isinstance(mesh, Mesh) else {0}
        if 1 < len(hosts) < jax.process_count():
            raise ValueError(f"the mesh spans {len(hosts)} hosts: use one, or all of them")
        if len(hosts) > 1 and _caches_programs() and not _caches_collectives(mesh):
            raise ValueError(
                "on several CPU hosts, a program from JAX's compilation cache can run its "
                "collectives out of order and hang: unset JAX_COMPILATION_CACHE_DIR"
            )
        # `jax.make_mesh` gives explicit axes, under which each reshape would need a sharding.
        return Mesh(mesh.devices, mesh.axis_names) if isinstance(mesh, Mesh) else mesh

    def copies(self, layer: int) -> int:
        """How often a pool repeats each KV head, so that each device has those of its queries."""
        heads = self.layers[layer].kv_heads
        return math.lcm(heads, devices(self.mesh)) // heads

    def pool_heads(self, layer: int) -> int:
        """The KV heads on each device."""
        return self.layers[layer].kv_heads * self.copies(layer) // devices(self.mesh)

    @property
    def windows(self) -> dict[str, int | None]:
        """Each group's window, sliding first."""
        found = {layer.group: layer.window for layer in self.layers}
        return {group: found[group] for group in (SLIDING, GLOBAL) if group in found}

    @property
    def ropes(self) -> tuple[Rope, ...]:
        """The distinct rotations, each of which needs a table."""
        return tuple(dict.fromkeys(x.rope for x in self.layers if x.rope and x.rope.frequencies))

    def owners(self, group: str) -> list[int]:
        """The layers of ``group`` that have a pool."""
        return [i for i, x in enumerate(self.layers) if x.group == group and x.donor is None]

    def owner(self, layer: int) -> int:
        """The layer whose pool it reads."""
        donor = self.layers[layer].donor
        return layer if donor is None else donor

    def pool_index(self, layer: int) -> int:
        """Its pool's number in its group."""
        return self.owners(self.layers[layer].group).index(self.owner(layer))

    @property
    def compressed_shape(self) -> tuple[int, int]:
        """The global pools, and the most KV heads in one: the axes of what compression records."""
        owners = self.owners(GLOBAL)
        return len(owners), max((self.layers[i].kv_heads for i in owners), default=0)

    def token_size(self, group: str) -> int:
        """The elements of K and V that one token takes in ``group``, on each device."""
        return sum(2 * self.pool_heads(i) * self.layers[i].head_dim for i in self.owners(group))


def _caches_collectives(mesh: Mesh) -> bool:
    return machine.for_platform(mesh.devices.flat[0].platform).caches_collectives


def _caches_programs() -> bool:
    config = jax.config.values
    return bool(config["jax_enable_compilation_cache"] and config["jax_compilation_cache_dir"])
