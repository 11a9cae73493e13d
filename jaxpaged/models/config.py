"""What the decoder computes, however a checkpoint spells it."""

import dataclasses
import functools
from collections.abc import Callable, Iterable

import jax
from jax.sharding import Mesh

from jaxpaged.cache.layer_specs import LayerSpec
from jaxpaged.cache.spec import KVSpec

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


@dataclasses.dataclass(frozen=True)
class GroupedRouting:
    """Experts get sigmoid scores, and are chosen from the best ``used`` of equal ``groups``."""

    groups: int
    used: int
    scale: float  # Of the chosen experts' shares.


@dataclasses.dataclass(frozen=True)
class Clamping:
    """An expert gives ``gate * sigmoid(alpha * gate) * (up + 1)``, with both within ``limit``."""

    alpha: float
    limit: float


@dataclasses.dataclass(frozen=True)
class LatentConfig:
    """The sizes of latent attention that the cache does not need to know."""

    query_rank: int | None  # Queries go through a bottleneck of this width, if there is one.
    key_dim: int  # Of a head's part that RoPE does not turn.
    value_dim: int
    interleaved: bool  # RoPE pairs neighbouring dims.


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
    gated_attention: bool = False  # q_proj also gives a gate on each head's output
    rotates_first_dims: bool = False  # RoPE's pairs lie within the front of a head
    latent: LatentConfig | None = None
    recurrent_mixer: str | None = None  # of the recurrent layers: a key of RECURRENT_MIXERS
    conv_bias: bool = False
    tiled_out_proj: bool = False  # a DeltaNet's out_proj has its heads in a GGUF's order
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

    shared_expert_width: int = 0  # and every token goes through an MLP of this width too
    routing: GroupedRouting | None = None  # in place of a softmax
    clamping: Clamping | None = None  # with it, the router and the experts have biases
    prediction_layers: int = 0  # a checkpoint may have this many more, which only guess ahead
    # Parts of tensors' names in a checkpoint, each with the decoder's name for it.
    renamed: tuple[tuple[str, str], ...] = dataclasses.field(default=(), repr=False)
    # The values that it was read from, as JSON, for `save_model`.
    source: str = dataclasses.field(default="", repr=False, compare=False)

    def on_mesh(self, mesh: Mesh | None) -> "ModelConfig":
        return dataclasses.replace(self, kv_spec=dataclasses.replace(self.kv_spec, mesh=mesh))

    def own_name(self, stored: str) -> str:
        """Returns the decoder's name for a tensor of a checkpoint."""
        return _with_parts_replaced(stored, self.renamed)

    def stored_name(self, own: str) -> str:
        """Returns a checkpoint's name for a parameter of the decoder."""
        return _with_parts_replaced(own, [(ours, theirs) for theirs, ours in self.renamed])

    @property
    def layers(self) -> tuple[LayerSpec, ...]:
        return self.kv_spec.layers

    @property
    def vocab_size(self) -> int:
        return self.kv_spec.vocab_size

    @property
    def max_positions(self) -> int:
        return self.kv_spec.max_positions


def _with_parts_replaced(name: str, changes: Iterable[tuple[str, str]]) -> str:
    for old, new in changes:
        name = f".{name}".replace(f".{old}.", f".{new}.")[1:]
    return name
