"""The layers that mix tokens: attention, and the recurrent ones. Each is a file and a line here."""

from jaxpaged.models.mixers.attention import Attention
from jaxpaged.models.mixers.delta_net import GatedDeltaNet
from jaxpaged.models.mixers.latent import LatentAttention
from jaxpaged.models.mixers.short_conv import ShortConv

__all__ = ["RECURRENT_MIXERS", "Attention", "LatentAttention"]

# By the name that checkpoints give them, which is a config's `recurrent_mixer`.
RECURRENT_MIXERS = {"linear_attn": GatedDeltaNet, "conv": ShortConv}
