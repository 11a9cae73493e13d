"""What the decoder computes, however a checkpoint spells it."""

import dataclasses
import functools
from collections.abc import Callable

import jax
from jax.sharding import Mesh

from jaxpaged.cache.spec import KVSpec, LayerSpec

_tanh_gelu = functools.partial(jax.nn.gelu, approximate=True)

ACTIVATIONS: dict[str, Callable[[jax.Array], jax.Array]] = {
    "silu": jax.nn.silu,
    "swish": jax.nn.silu,
    "gelu": functools.partial(jax.nn.gelu, approximate=False),
    "gelu_new": _tanh_gelu,
    "gelu_pytorch_tanh": _tanh_gelu,
}


@dataclasses.dataclass(frozen=True)
class ExpertsConfig:
    """Each token goes through ``used`` of ``count`` MLPs of one ``width``."""

    count: int
    used: int
    width: int


@dataclasses.dataclass(frozen=True, kw_only=True)
class ModelConfig:
    """The decoder's architecture. The defaults are Llama's, and each family changes a few."""

    model_type: str
    kv_spec: KVSpec = dataclasses.field(repr=False)
    hidden_size: int
    mlp_widths: tuple[int, ...] = dataclasses.field(repr=False)  # one for each layer
    activation: str
    eps: float
    tied_embeddings: bool

    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False

    score_scale: float | None = None  # None is head_dim ** -0.5
    qk_norm: bool = False
    v_norm: bool = False
    global_k_is_v: bool = False  # global layers have no v_proj
    # `kv_spec` says this too, but a saved context's fingerprint reads it from here.
    layers_without_rope: tuple[int, ...] = ()
    query_growth: float = 0.0  # queries are scaled by 1 + growth * log(1 + position // period)
    query_growth_period: int = 1

    norm_offset: float = 0.0  # a norm multiplies by norm_offset + weight
    norm_in_float32: bool = False  # that product comes before the cast back, not after it
    sandwich_norms: bool = False  # attention and the MLP are normed on the way out too
    scaled_embeddings: bool = False  # by sqrt(hidden_size)
    layer_scalar: bool = False
    logit_softcap: float | None = None

    per_layer_width: int = 0  # of the per-layer embeddings; 0 turns them off
    experts: ExpertsConfig | None = None  # beside each MLP, unless sparse_layers names any
    sparse_layers: tuple[int, ...] = ()  # the layers with experts in place of their MLP
    shares_sum_to_one: bool = True  # in those, the chosen experts' shares are normalised

    # The values that it was read from, as JSON, for `save_model`.
    source: str = dataclasses.field(default="", repr=False, compare=False)

    def on_mesh(self, mesh: Mesh | None) -> "ModelConfig":
        return dataclasses.replace(self, kv_spec=dataclasses.replace(self.kv_spec, mesh=mesh))

    @property
    def layers(self) -> tuple[LayerSpec, ...]:
        return self.kv_spec.layers

    @property
    def vocab_size(self) -> int:
        return self.kv_spec.vocab_size

    @property
    def max_positions(self) -> int:
        return self.kv_spec.max_positions
