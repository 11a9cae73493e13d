"""What a model is given as ``kv``: a cache in the middle of a step."""

from collections.abc import Callable
from typing import Annotated, NamedTuple, Self

from flax import struct
from jax import Array

from jaxpaged.cache.spec import KVSpec
from pallas_kernels import Norms

Projection = Annotated[Array, "heads dim width"] | Callable[[], Array]


class ScoreInputs(NamedTuple):
    """What a layer passes to ``attend`` only for scores."""

    hidden: Annotated[Array, "tokens width"] | None
    output_projection: Projection | None

    def get(self, name: str, layer: int, spec: KVSpec) -> Array:
        """Returns one of them. Raises ``ValueError`` if it is missing, or has the wrong shape."""
        if (given := getattr(self, name)) is None:
            raise ValueError(
                f"this score reads {name}, which layer {layer} of the model does not pass: "
                f"call kv.attend(..., {name}=...)"
            )
        array, own = given() if callable(given) else given, spec.layers[layer]
        front = array.shape[:1] if name == "hidden" else (own.q_heads, own.head_dim)
        if array.shape != (shape := (*front, spec.hidden_size or array.shape[-1])):
            raise ValueError(f"{name} of layer {layer} is {array.shape}, but it must be {shape}")
        return array


class Attending(struct.PyTreeNode):
    """The ``kv`` that a model's ``__call__`` gets. Each layer calls ``attend`` on it once.

    Attributes:
        positions: ``[tokens]``, each packed token's position in its own sequence.
    """

    positions: Annotated[Array, "tokens"]
    spec: KVSpec = struct.field(pytree_node=False)
    attended: frozenset[int] = struct.field(pytree_node=False)

    def attend(
        self,
        layer: int,
        q: Annotated[Array, "tokens heads dim"],
        k: Annotated[Array, "tokens kv_heads dim"] | None = None,
        v: Annotated[Array, "tokens kv_heads dim"] | None = None,
        *,
        scale: float | None = None,
        q_norm: Annotated[Array, "dim"] | None = None,
        k_norm: Annotated[Array, "dim"] | None = None,
        v_norm: bool = False,
        eps: float = 1e-6,
        hidden: Annotated[Array, "tokens width"] | None = None,
        output_projection: Projection | None = None,
    ) -> tuple[Annotated[Array, "tokens heads dim"], Self]:
        """Norms and rotates raw projections, stores K and V, and attends.

        Args:
            layer: The layer's index in the spec, which gives its RoPE and its window.
            q: The queries.
            k: The keys. A layer with a donor passes neither ``k`` nor ``v``.
            v: The values. Without them, ``k`` is the projection of both.
            scale: The factor on the scores, which is ``dim ** -0.5`` by default.
            q_norm: The weight of an RMS norm over each query head, if there is one.
            k_norm: The same for the keys.
            v_norm: Whether the values get an RMS norm with no weight.
            eps: The epsilon of those norms.
            hidden: The normed input that the projections came from, for the scores that read it.
            output_projection: ``[heads, dim, width]``, the matrix that follows attention, for the
                scores that read it. It may be a function that returns it, which only they call.

        Returns:
            The attention's output, and the ``kv`` to give the next layer.
        """
        if layer in self.attended or layer not in range(len(self.spec.layers)):
            raise ValueError(f"call kv.attend once for each layer of the spec: got layer {layer}")
        spec = self.spec.layers[layer]
        if (k is None) != (spec.donor is not None):
            raise ValueError(f"layer {layer} must pass k if, and only if, it has no donor")
        if spec.donor is not None and spec.donor not in self.attended:
            raise ValueError(f"layer {layer} must attend after its donor, layer {spec.donor}")
        for name, x, heads in (
            ("q", q, spec.q_heads),
            ("k", k, spec.kv_heads),
            ("v", v, spec.kv_heads),
        ):
            shape = len(self.positions), heads, spec.head_dim
            if x is not None and x.shape != shape:
                raise ValueError(f"{name} of layer {layer} is {x.shape}, but its spec says {shape}")
        scale = spec.head_dim**-0.5 if scale is None else float(scale)
        out, kv = self._attend(layer, q, k, v, scale, Norms(q_norm, k_norm, v_norm, eps))
        kv = kv._take_score_inputs(layer, ScoreInputs(hidden, output_projection))
        return out.astype(q.dtype), kv.replace(attended=self.attended | {layer})

    def check_complete(self) -> None:
        """Raises ``ValueError`` unless every layer has attended."""
        if missing := sorted(set(range(len(self.spec.layers))) - self.attended):
            raise ValueError(
                f"layers {missing} never reached the cache: each layer must call kv.attend, "
                "and the model must return the last kv that it gives"
            )

    def _attend(
        self, layer: int, q: Array, k: Array | None, v: Array | None, scale: float, norms: Norms
    ) -> tuple[Array, Self]:
        raise NotImplementedError

    def _take_score_inputs(self, layer: int, inputs: ScoreInputs) -> Self:
        return self
