"""The one decoder. Every family is a ``ModelConfig`` of it."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Annotated, Any

import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.sharding import Mesh
from jax.typing import DTypeLike

from jaxpaged.cache.spec import KVSpec
from jaxpaged.device.dtypes import resolve_dtype
from jaxpaged.device.forks import check_not_forked
from jaxpaged.device.sharding import replicated
from jaxpaged.models.config import ACTIVATIONS, ModelConfig
from jaxpaged.models.experts import Experts
from jaxpaged.models.families import parse_config
from jaxpaged.models.layers import MLP, Embedding, Hidden, Linear, Norm
from jaxpaged.models.mixers import RECURRENT_MIXERS, Attention, LatentAttention
from jaxpaged.models.routers import Router, experts_mlp
from jaxpaged.models.text import TextAssets
from jaxpaged.models.weights.forms import Shape, WeightForm
from jaxpaged.models.weights.linear import project
from jaxpaged.models.weights.sources import Weights, random_weights


class Layer(nnx.Module):
    """One decoder layer: attention or a recurrent mixer, and then an MLP, experts or both."""

    mixer = "self_attn"  # The attribute that holds it. Only a recurrent layer sets another.

    def __init__(self, weights: Weights, config: ModelConfig, index: int) -> None:
        def norm(name: str) -> Norm:
            return Norm(weights / name, config)

        self.sandwich_norms = config.sandwich_norms
        self.has_experts = config.experts is not None and not config.sparse_layers
        self.activation = config.activation
        self.input_layernorm = norm("input_layernorm")
        kind: Any = LatentAttention if config.latent else Attention
        if config.recurrent_mixer and index in config.kv_spec.states:
            self.mixer, kind = config.recurrent_mixer, RECURRENT_MIXERS[config.recurrent_mixer]
        setattr(self, self.mixer, kind(weights / self.mixer, config, index))
        self.post_attention_layernorm = norm("post_attention_layernorm")
        self.mlp = (
            experts_mlp(weights / "mlp", config, config.experts)
            if config.experts and index in config.sparse_layers
            else MLP(weights / "mlp", config, config.mlp_widths[index])
        )
        if config.sandwich_norms:
            self.pre_feedforward_layernorm = norm("pre_feedforward_layernorm")
            self.post_feedforward_layernorm = norm("post_feedforward_layernorm")
        if config.experts and self.has_experts:
            self.router = Router(weights / "router", config, config.experts)
            self.experts = Experts(weights / "experts", config, config.experts)
            self.pre_feedforward_layernorm_2 = norm("pre_feedforward_layernorm_2")
            self.post_feedforward_layernorm_1 = norm("post_feedforward_layernorm_1")
            self.post_feedforward_layernorm_2 = norm("post_feedforward_layernorm_2")
        if width := config.per_layer_width:
            hidden = config.hidden_size
            self.per_layer_input_gate = Linear(weights / "per_layer_input_gate", hidden, width)
            self.per_layer_projection = Linear(weights / "per_layer_projection", width, hidden)
            self.post_per_layer_input_norm = norm("post_per_layer_input_norm")
        self.layer_scalar = weights.param("layer_scalar", 1) if config.layer_scalar else None

    def __call__(
        self, x: Hidden, kv: Any, own_input: Annotated[Array, "tokens width"] | None
    ) -> tuple[Hidden, Any]:
        attended, kv = getattr(self, self.mixer)(self.input_layernorm(x), kv)
        if self.sandwich_norms:
            x += self.post_attention_layernorm(attended)
            x += self.post_feedforward_layernorm(self._feedforward(x))
        else:
            x += attended
            x += self.mlp(self.post_attention_layernorm(x))
        if own_input is not None:
            gate = ACTIVATIONS[self.activation](self.per_layer_input_gate(x))
            x += self.post_per_layer_input_norm(self.per_layer_projection(gate * own_input))
        if self.layer_scalar is not None:
            x *= self.layer_scalar[...]
        return x, kv

    def _feedforward(self, x: Hidden) -> Hidden:
        dense = self.mlp(self.pre_feedforward_layernorm(x))
        if not self.has_experts:
            return dense
        mixed = self.experts(self.pre_feedforward_layernorm_2(x), *self.router(x))
        return self.post_feedforward_layernorm_1(dense) + self.post_feedforward_layernorm_2(mixed)


class Decoder(nnx.Module):
    """A language model of any built-in family, over many sequences packed on one axis.

    It is a pytree whose leaves are its weights, so it passes through ``jax.jit`` and ``jax.grad``.

    Attributes:
        config: The ``ModelConfig``.
        text: The tokenizer, the end tokens and the sampling defaults.
        form: How the matrices are held, as ``weights=`` chose.
    """

    def __init__(
        self, config: ModelConfig, weights: Weights, text: TextAssets | None = None
    ) -> None:
        self.form = weights.form
        self.config = nnx.static(config)
        self.text = nnx.static(text or TextAssets())
        weights = dataclasses.replace(weights, mesh=config.kv_spec.mesh)
        vocab, hidden, depth = config.vocab_size, config.hidden_size, len(config.layers)
        # The largest tensors come first, while there is room for a loader's temporary copies.
        if width := config.per_layer_width:
            self.embed_tokens_per_layer = Embedding(
                weights / "embed_tokens_per_layer", vocab, depth * width, width**0.5
            )
            self.per_layer_model_projection = Linear(
                weights / "per_layer_model_projection", hidden, depth * width
            )
            self.per_layer_projection_norm = Norm(
                weights / "per_layer_projection_norm", config, width
            )
        scale = hidden**0.5 if config.scaled_embeddings else 1.0
        self.embed_tokens = Embedding(weights / "embed_tokens", vocab, hidden, scale)
        tied = config.tied_embeddings
        self.lm_head = None if tied else Linear(weights / "lm_head", hidden, vocab)
        self.layers = nnx.List([Layer(weights / "layers" / i, config, i) for i in range(depth)])
        self.norm = Norm(weights / "norm", config)

    @property
    def kv_spec(self) -> KVSpec:
        """What a cache must know of the model: each layer's heads, window and RoPE, or state."""
        return self.config.kv_spec

    @property
    def dtype(self) -> jnp.dtype:
        """The dtype of the activations."""
        return (self.embed_tokens if self.form is WeightForm.FLOAT else self.norm).weight.dtype

    def __call__(self, tokens: Annotated[Array, "tokens"], kv: Any) -> tuple[Hidden, Any]:
        """Returns the hidden states after the final norm, and ``kv`` with these tokens written."""
        x = self.embed_tokens(tokens)
        inputs = self._per_layer_inputs(tokens, x) if self.config.per_layer_width else None
        for index, layer in enumerate(self.layers):
            x, kv = layer(x, kv, None if inputs is None else inputs[:, index])
        return self.norm(x), kv

    def logits(self, hidden: Annotated[Array, "rows hidden"]) -> Annotated[Array, "rows vocab"]:
        """Applies the head to hidden states. The logits are float32 for any dtype."""
        head = self.embed_tokens if self.lm_head is None else self.lm_head
        if self.lm_head is None or type(head) is Linear:
            [logits] = project(hidden, (head.weight[...],), head.mesh, head.axis)
        else:  # A user has wrapped or replaced it.
            logits = head(hidden).astype(jnp.float32)
        logits = replicated(logits, self.kv_spec.mesh)
        cap = self.config.logit_softcap
        return logits if cap is None else cap * jnp.tanh(logits / cap)

    def _per_layer_inputs(
        self, tokens: Annotated[Array, "tokens"], embedded: Hidden
    ) -> Annotated[Array, "tokens layers width"]:
        shape = (len(tokens), len(self.layers), -1)
        looked_up = self.embed_tokens_per_layer(tokens).reshape(shape)
        projected = self.per_layer_model_projection(embedded) * self.config.hidden_size**-0.5
        return (looked_up + self.per_layer_projection_norm(projected.reshape(shape))) * 2**-0.5


@functools.lru_cache(maxsize=4)
def parameter_shapes(config: ModelConfig) -> Mapping[str, Shape]:
    """Returns each parameter's shape by name, in the order in which a model is loaded."""
    shapes = {}

    def note(name: str, shape: Shape) -> Any:
        shapes[name] = shape

    Decoder(config, Weights(note))
    return shapes


def init_model(
    config: Mapping[str, Any] | ModelConfig,
    seed: int = 0,
    *,
    dtype: DTypeLike | None = None,
    mesh: Mesh | None = None,
) -> Decoder:
    """Builds a model of a built-in family with random weights and no tokenizer.

    Args:
        config: The contents of a config.json, or another model's ``config``.
        seed: Seeds the matrices, which are normal with a standard deviation of 0.02.
        dtype: The dtype of weights and activations. The default is that of ``load_model``.
        mesh: A mesh with a ``"model"`` axis, over which the weights are split.

    Raises:
        ValueError: If the config has an unknown ``model_type`` or an invalid value.
    """
    check_not_forked()
    if isinstance(config, Mapping):
        config = parse_config(config)
    if not isinstance(config, ModelConfig):
        raise TypeError(f"config must be a dict as in config.json, not {type(config).__name__}")
    config = config if mesh is None else config.on_mesh(mesh)
    return Decoder(config, random_weights(config, seed, resolve_dtype(dtype)))
