"""The forms in which a model can hold its matrices."""

import enum
import re
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jaxpaged import validate
from pallas_kernels.formats.blocks import WORD, BlockType, Quantised

Shape = tuple[int, ...]
Encoding = np.dtype | BlockType  # How one parameter is held.

# Errors in these cost most, as they reach the logits, or a choice of experts, unaveraged.
_VOCABULARY = re.compile(r"(^|\.)(embed_tokens|lm_head)\.")
_ROUTER = re.compile(r"(^|\.)(router|gate|shared_expert_gate|in_proj_[ab])\.")  # And other gates.
# These have two axes or more, but no matmul reads them as they lie.
_READ_AS_FLOATS = re.compile(r"(_proj_bias|\.(conv|conv1d|kv_b_proj(\.\w+)*)\.weight)$")
# 16 bits are too coarse for rates of decay, and for the small differences that choose experts.
_FLOAT32 = re.compile(r"\.(A_log|dt_bias|e_score_correction_bias)$")


class WeightForm(enum.Enum):
    """The values of ``weights=``."""

    FLOAT = "float"  # In the dtype of the activations.
    STORED = "stored"  # In the file's 16 bits or blocks.
    INT8 = "int8"
    INT4 = "int4"

    @classmethod
    def named(cls, name: str) -> "WeightForm":
        return cls(validate.choice("weights", name, [form.value for form in cls]))

    @property
    def quantises(self) -> bool:
        return self in (WeightForm.INT8, WeightForm.INT4)

    def encoding(self, name: str, shape: Shape, stored: Encoding, dtype: DTypeLike) -> Encoding:
        """Returns how this form holds a ``stored`` parameter in a model of ``dtype``."""
        dtype = float_dtype(name, dtype)
        if self is WeightForm.FLOAT or len(shape) < 2 or _READ_AS_FLOATS.search(name):
            return dtype
        if self is WeightForm.STORED:
            is_narrower = isinstance(stored, BlockType) or 1 < stored.itemsize < dtype.itemsize
            return stored if is_narrower else dtype
        has_8_bits = self is WeightForm.INT8 or _VOCABULARY.search(name)
        kind = BlockType.Q8_0 if has_8_bits else BlockType.IQ4_NL
        return dtype if shape[-1] % kind.weights or _ROUTER.search(name) else kind


def float_dtype(name: str, dtype: DTypeLike) -> np.dtype:
    """Returns the dtype of a parameter that is held as floats, in a model of ``dtype``."""
    return jnp.dtype(np.float32 if _FLOAT32.search(name) else dtype)


def encoding_of(parameter: Any) -> Encoding:
    return parameter.kind if isinstance(parameter, Quantised) else parameter.dtype


def check_not_cast(parameter: Any) -> Any:
    """Returns the parameter, or raises if its quantised blocks were cast like numbers."""
    if isinstance(parameter, Quantised) and (dtype := parameter.words.dtype) != WORD:
        raise TypeError(
            f"a {parameter.kind.name} matrix was cast to {dtype}, but its array holds "
            'blocks and not numbers: to edit weights, load the model with weights="float"'
        )
    return parameter


def array_layout(shape: Shape, encoding: Encoding) -> tuple[Shape, np.dtype]:
    """Returns the shape and dtype of the array that holds a parameter in this encoding."""
    if isinstance(encoding, BlockType):
        return encoding.words_shape(shape), WORD
    return shape, encoding
