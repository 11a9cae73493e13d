"""What a model asks of its cache. All of it is static and hashable."""

import dataclasses
import functools
import math
from typing import Any

import jax
import numpy as np
from jax.sharding import AbstractMesh, Mesh

from jaxpaged import validate
from jaxpaged.cache.bank import Bank
from jaxpaged.cache.groups import GLOBAL, RECURRENT
from jaxpaged.cache.layer_specs import LatentSpec, LayerSpec, RecurrentSpec, Rope
from jaxpaged.cache.protocols import GroupSpec
from jaxpaged.device import machine
from jaxpaged.device.sharding import AXIS, devices


@dataclasses.dataclass(frozen=True)
class KVSpec:
    """Describes a model to the cache. A model gives it as ``kv_spec``.

    Args:
        layers: A ``LayerSpec``, ``LatentSpec`` or ``RecurrentSpec`` for each layer, in order.
        vocab_size: Token ids run from 0 up to this.
        max_positions: The number of positions that the model knows.
        mesh: The devices, whose ``"model"`` axis splits the heads.
        hidden_size: The width of attention's input and output, for the scores that read those. An
            ``LLM`` finds it by itself, so only a ``PagedKV`` needs it.
    """

    layers: tuple[LayerSpec, ...]
    vocab_size: int
    max_positions: int
    mesh: Mesh | None = None
    hidden_size: int | None = dataclasses.field(default=None, compare=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "layers", tuple(self.layers))
        if not self.layers:
            raise ValueError("a KVSpec needs at least one layer")
        if len({isinstance(x, LatentSpec) for x in self.layers if x.group != RECURRENT}) > 1:
            raise ValueError("a model's attention layers must all be latent, or none of them")
        for name in self.groups:
            if len(kinds := {x.group_spec for x in self.layers if x.group == name}) > 1:
                raise ValueError(f"{name} layers share pages, so they need one window: got {kinds}")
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
        heads = math.gcd(*(layer.q_heads for layer in self.layers)) or devices(mesh)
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

    def bank(self, layer: int) -> Bank:
        """Returns the layers that share a pool with the one that ``layer`` reads."""
        return self._banks[self.owner(layer)]

    def banks(self, group: str) -> list[Bank]:
        return list(dict.fromkeys(map(self.bank, self.owners(group))))

    @functools.cached_property
    def _banks(self) -> dict[int, Bank]:
        """Global layers of one shape form a bank. No other is compressed, so each is its own."""
        members: dict[Any, list[int]] = {}
        for i, x in enumerate(self.layers):
            if x.has_pages:
                members.setdefault((x.kv_heads, x.head_dim) if x.group == GLOBAL else i, []).append(
                    i
                )
        banks = [
            Bank(tuple(x), tuple(map(self.pool_index, x)), self.layers[x[0]].kv_heads, self.mesh)
            for x in members.values()
        ]
        return {layer: bank for bank in banks for layer in bank.layers}

    @property
    def origins_bank(self) -> Bank:
        """All the global pools as one bank, which every device has whole: that of ``Origins``."""
        layers, heads = self.compressed_shape
        return Bank(tuple(self.owners(GLOBAL)), tuple(range(layers)), heads, mesh=None)

    @functools.cached_property
    def groups(self) -> dict[str, GroupSpec]:
        """Each kind of attention layer that the model has, by name, with the global one last."""
        layers = sorted(self.layers, key=lambda layer: layer.group == GLOBAL)
        return {layer.group: layer.group_spec for layer in layers if layer.group != RECURRENT}

    @functools.cached_property
    def states(self) -> dict[int, dict[str, jax.ShapeDtypeStruct]]:
        """The arrays of one sequence's recurrent state, by layer and name."""
        return {
            index: {name: jax.ShapeDtypeStruct(x, np.float32) for name, x in layer.state.items()}
            for index, layer in enumerate(self.layers)
            if isinstance(layer, RecurrentSpec)
        }

    @property
    def group_names(self) -> list[str]:
        """The groups that have pages: those of ``groups``, and then any recurrent one."""
        return [*self.groups, RECURRENT] if self.states else [*self.groups]

    @property
    def is_latent(self) -> bool:
        """Whether its attention layers store latents."""
        return any(isinstance(layer, LatentSpec) for layer in self.layers)

    def attention_layer(self, layer: Any) -> int:
        """Returns a user's index of a layer, or raises unless that layer has keys to read."""
        layer = validate.integer("layer", layer, least=0, most=len(self.layers) - 1)
        if layer in self.states:
            raise ValueError(
                f"layer {layer} is recurrent, so it has no keys or values: its state is in "
                f"ctx.past().states[{layer}]"
            )
        return layer

    @property
    def windows(self) -> dict[str, int | None]:
        """Each group's window, which is None for the global one."""
        return {name: group.window for name, group in self.groups.items()}

    @property
    def ropes(self) -> tuple[Rope, ...]:
        """The distinct rotations, each of which needs a table."""
        return tuple(dict.fromkeys(x.rope for x in self.layers if x.rope and x.rope.frequencies))

    def owners(self, group: str) -> list[int]:
        """Returns the layers of ``group`` that have a pool."""
        return [i for i, x in enumerate(self.layers) if x.group == group and x.has_pages]

    def owner(self, layer: int) -> int:
        """Returns the layer whose pool ``layer`` reads: its donor, or itself."""
        donor = self.layers[layer].donor
        return layer if donor is None else donor

    def pool_index(self, layer: int) -> int:
        """Returns the place of a layer's pool among those of its group."""
        return self.owners(self.layers[layer].group).index(self.owner(layer))

    def heads_shape(self, group: str) -> tuple[int, int]:
        """Returns how many of a group's layers have pages, and the most KV heads in one."""
        owners = self.owners(group)
        return len(owners), max((self.layers[i].kv_heads for i in owners), default=0)

    @property
    def compressed_shape(self) -> tuple[int, int]:
        """The ``heads_shape`` of the global group: the first axes of ``ByToken``."""
        return self.heads_shape(GLOBAL)

    @property
    def has_head(self) -> np.ndarray:
        """Bools of ``compressed_shape``, which are False for the heads that a layer lacks."""
        heads = np.array([self.layers[i].kv_heads for i in self.owners(GLOBAL)])
        return np.arange(self.compressed_shape[1]) < heads[:, None]

    @property
    def model_shape(self) -> tuple[int, int]:
        """The number of all layers and the most KV heads in one: the first axes of users' masks."""
        return len(self.layers), max(layer.kv_heads for layer in self.layers)


def _caches_collectives(mesh: Mesh) -> bool:
    return machine.for_platform(mesh.devices.flat[0].platform).caches_collectives


def _caches_programs() -> bool:
    config = jax.config.values
    return bool(config["jax_enable_compilation_cache"] and config["jax_compilation_cache_dir"])
