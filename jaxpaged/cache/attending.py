"""What a model is given as ``kv``: a cache in the middle of a step."""

from collections.abc import Callable
from typing import Annotated, Any, NamedTuple, Self, TypeVar

import jax.numpy as jnp
from flax import struct
from jax import Array

from jaxpaged.cache.layer_specs import LatentSpec, LayerSpec, RecurrentSpec
from jaxpaged.cache.recurrences import Convolution, DeltaRule, Inputs, OwnRecurrence, Recurrence
from jaxpaged.cache.rotary import join_rotated, without_rotated
from jaxpaged.cache.spec import KVSpec
from pallas_kernels import Norms

Spec = TypeVar("Spec", bound=LayerSpec)
Projection = Annotated[Array, "heads dim width"] | Callable[[], Array]


class Options(NamedTuple):
    """How a layer attends."""

    scale: float
    norms: Norms = Norms()
    sinks: Annotated[Array, "heads"] | None = None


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
    """The ``kv`` that a model's ``__call__`` gets. Each attention layer calls it once.

    A recurrent layer calls it once for each array of its state.

    Attributes:
        positions: ``[tokens]``, each packed token's position in its own sequence.
    """

    positions: Annotated[Array, "tokens"]
    spec: KVSpec = struct.field(pytree_node=False)
    attended: frozenset[int | tuple[int, str]] = struct.field(pytree_node=False)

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
        sinks: Annotated[Array, "heads"] | None = None,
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
            sinks: If the spec ``has_sinks``, each head's logit that takes weight from its keys.
            hidden: The normed input that the projections came from, for the scores that read it.
            output_projection: ``[heads, dim, width]``, the matrix that follows attention, for the
                scores that read it. It may be a function that returns it, which only they call.

        Returns:
            The attention's output, and the ``kv`` to give the next layer.
        """
        spec = self._unattended(layer, LayerSpec, "attend")
        if (sinks is None) == spec.has_sinks or (sinks is not None and sinks.shape != q.shape[1:2]):
            raise ValueError(
                f"layer {layer} must pass sinks, one for each query head, if and only if its spec "
                "has has_sinks=True"
            )
        if (k is None) != (spec.donor is not None):
            raise ValueError(f"layer {layer} must pass k if, and only if, it has no donor")
        if spec.donor is not None and spec.donor not in self.attended:
            raise ValueError(f"layer {layer} must attend after its donor, layer {spec.donor}")
        queries, keys = (
            (len(self.positions), x, spec.head_dim) for x in (spec.q_heads, spec.kv_heads)
        )
        _check_shapes(layer, q=(q, queries), k=(k, keys), v=(v, keys))
        scale = spec.head_dim**-0.5 if scale is None else float(scale)
        options = Options(
            scale,
            Norms(q_norm, k_norm, v_norm, eps),
            sinks if sinks is None else sinks.astype(jnp.float32),
        )
        return self._attend_once(layer, q, k, v, options, ScoreInputs(hidden, output_projection))

    def attend_latent(
        self,
        layer: int,
        q: Annotated[Array, "tokens heads latent_dim"],
        q_rotated: Annotated[Array, "tokens heads rotated_dim"],
        latent: Annotated[Array, "tokens latent_dim"],
        k_rotated: Annotated[Array, "tokens rotated_dim"],
        *,
        scale: float,
        hidden: Annotated[Array, "tokens width"] | None = None,
        output_projection: Projection | None = None,
    ) -> tuple[Annotated[Array, "tokens heads latent_dim"], Self]:
        """Stores each token's latent and rotated part, and attends with the latents as values.

        Args:
            layer: The index of a ``LatentSpec``.
            q: The queries, with the keys' up-projection folded in.
            q_rotated: Their part that RoPE is to turn, whose first half pairs with its second.
            latent: What each token's keys and values are projected from, after any norm.
            k_rotated: The part of the keys that RoPE is to turn, which all heads share.
            scale: The factor on the scores.
            hidden: As for ``attend``.
            output_projection: As for ``attend``, from a head's latent to the residual stream.

        Returns:
            Each head's weighted sum of latents, and the ``kv`` to give the next layer.
        """
        spec, tokens = self._unattended(layer, LatentSpec, "attend_latent"), len(self.positions)
        _check_shapes(
            layer,
            q=(q, (tokens, spec.q_heads, spec.latent_dim)),
            q_rotated=(q_rotated, (tokens, spec.q_heads, spec.rotated_dim)),
            latent=(latent, (tokens, spec.latent_dim)),
            k_rotated=(k_rotated, (tokens, spec.rotated_dim)),
        )

        def from_stored_vectors() -> Array:
            inner: Any = output_projection() if callable(output_projection) else output_projection
            unused = jnp.zeros((len(inner), inner.shape[2], spec.rotated_dim), inner.dtype)
            return join_rotated(unused, inner.swapaxes(1, 2)).swapaxes(1, 2)

        inputs = ScoreInputs(hidden, None if output_projection is None else from_stored_vectors)
        queries, keys = join_rotated(q_rotated, q), join_rotated(k_rotated, latent)[:, None]
        out, kv = self._attend_once(layer, queries, keys, None, Options(float(scale)), inputs)
        return without_rotated(out, spec.rotated_dim), kv

    def convolve(
        self,
        layer: int,
        name: str,
        x: Annotated[Array, "tokens channels"],
        weight: Annotated[Array, "channels width"],
    ) -> tuple[Annotated[Array, "tokens channels"], Self]:
        """Convolves each channel with its last ``width`` inputs, and advances the state ``name``.

        That is ``[width - 1, channels]``. ``weight[:, -1]`` multiplies a token's own input.
        """
        kept, channels = self._unadvanced(layer, name, "[width - 1, channels]")
        _check_shapes(
            layer, x=(x, (len(self.positions), channels)), weight=(weight, (channels, kept + 1))
        )
        return self._advance_once(layer, name, Convolution(weight.astype(jnp.float32)), (x,))

    def delta_rule(
        self,
        layer: int,
        name: str,
        q: Annotated[Array, "tokens key_heads key_dim"],
        k: Annotated[Array, "tokens key_heads key_dim"],
        v: Annotated[Array, "tokens heads value_dim"],
        log_decay: Annotated[Array, "tokens heads"],
        beta: Annotated[Array, "tokens heads"],
    ) -> tuple[Annotated[Array, "tokens heads value_dim"], Self]:
        """Runs the gated delta rule on the state ``name``, of ``[heads, key_dim, value_dim]``.

        For each token, a head's matrix ``S`` is multiplied by ``exp(log_decay)``, and gains the
        outer product of ``k`` and ``beta * (v - k @ S)``. The output is ``q @ S``. Nothing is
        normed or scaled here, and a key head serves ``heads // key_heads`` neighbouring heads.
        """
        heads, key_dim, value_dim = self._unadvanced(layer, name, "[heads, key_dim, value_dim]")
        tokens = len(self.positions)
        key_heads = q.shape[1] if q.ndim == 3 and heads % q.shape[1] == 0 else heads
        _check_shapes(
            layer,
            q=(q, (tokens, key_heads, key_dim)),
            k=(k, (tokens, key_heads, key_dim)),
            v=(v, (tokens, heads, value_dim)),
            log_decay=(log_decay, (tokens, heads)),
            beta=(beta, (tokens, heads)),
        )
        inputs = tuple(x.astype(jnp.float32) for x in (q, k, v, log_decay, beta))
        out, kv = self._advance_once(layer, name, DeltaRule(), inputs)
        return out.astype(v.dtype), kv

    def recur(
        self, layer: int, name: str, update: Callable[..., tuple[Array, Any]], *inputs: Array
    ) -> tuple[Any, Self]:
        """Advances the state ``name`` by a rule of your own, a token at a time.

        Args:
            layer: The index of a ``RecurrentSpec``.
            name: Which of its state's arrays to advance.
            update: ``update(state, *inputs)`` gets one sequence's state and one token's inputs. It
                returns the next state, and that token's output.
            *inputs: Arrays ``[tokens, ...]``.

        Returns:
            The outputs ``[tokens, ...]``, and the ``kv`` to go on with.
        """
        self._unadvanced(layer, name)
        if not inputs or any(jnp.shape(x)[:1] != self.positions.shape for x in inputs):
            raise ValueError(
                f"layer {layer} must pass one input or more, each with {len(self.positions)} "
                f"tokens on its first axis: got {[jnp.shape(x) for x in inputs]}"
            )
        return self._advance_once(layer, name, OwnRecurrence(update), inputs)

    def check_complete(self) -> None:
        """Raises ``ValueError`` unless every layer has attended, or advanced all of its state."""
        states = self.spec.states
        for layer, name in ((i, name) for i, state in states.items() for name in state):
            if (layer, name) not in self.attended:
                raise ValueError(
                    f"layer {layer} never advanced its state {name!r}: it must call kv.convolve, "
                    "kv.delta_rule or kv.recur, and the model must return the last kv that it gives"
                )
        if missing := sorted(set(range(len(self.spec.layers))) - states.keys() - self.attended):
            raise ValueError(
                f"layers {missing} never reached the cache: each layer must call kv.attend, "
                "and the model must return the last kv that it gives"
            )

    def _unattended(self, layer: int, kind: type[Spec], call: str) -> Spec:
        """Returns the spec of a layer that is of this ``kind``, and has yet to attend."""
        if layer in self.attended or layer not in range(len(self.spec.layers)):
            raise ValueError(f"call kv.{call} once for each layer of the spec: got layer {layer}")
        spec = self.spec.layers[layer]
        if not isinstance(spec, kind) or (
            kind is LayerSpec and isinstance(spec, LatentSpec | RecurrentSpec)
        ):
            raise ValueError(f"layer {layer} has a {type(spec).__name__}, so it cannot kv.{call}")
        return spec

    def _unadvanced(self, layer: int, name: str, axes: str | None = None) -> tuple[int, ...]:
        """Returns the shape of a state that has these ``axes``, and has yet to advance."""
        if (state := self.spec.states.get(layer, {}).get(name)) is None:
            raise ValueError(f"layer {layer} has no RecurrentSpec with a state named {name!r}")
        if (layer, name) in self.attended:
            raise ValueError(f"layer {layer} has advanced its state {name!r} already in this step")
        if axes and state.ndim != len(axes.split(",")):
            raise ValueError(f"the state {name!r} of layer {layer} is {state.shape}, not {axes}")
        return state.shape

    def _attend_once(
        self,
        layer: int,
        q: Array,
        k: Array | None,
        v: Array | None,
        options: Options,
        inputs: ScoreInputs,
    ) -> tuple[Array, Self]:
        out, kv = self._attend(layer, q, k, v, options)
        kv = kv._take_score_inputs(layer, inputs)
        return out.astype(q.dtype), kv.replace(attended=self.attended | {layer})

    def _advance_once(
        self, layer: int, name: str, rule: Recurrence, inputs: Inputs
    ) -> tuple[Any, Self]:
        out, kv = self._advance(layer, name, rule, inputs)
        return out, kv.replace(attended=self.attended | {(layer, name)})

    def _attend(
        self, layer: int, q: Array, k: Array | None, v: Array | None, options: Options
    ) -> tuple[Array, Self]:
        raise NotImplementedError

    def _advance(self, layer: int, name: str, rule: Recurrence, inputs: Inputs) -> tuple[Any, Self]:
        raise NotImplementedError

    def _take_score_inputs(self, layer: int, inputs: ScoreInputs) -> Self:
        return self


def _check_shapes(layer: int, **arrays: tuple[Array | None, tuple[int, ...]]) -> None:
    for name, (x, shape) in arrays.items():
        if x is not None and x.shape != shape:
            raise ValueError(f"{name} of layer {layer} is {x.shape}, but its spec says {shape}")
