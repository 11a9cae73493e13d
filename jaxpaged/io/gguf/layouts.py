"""Where a parameter's rows and columns lie in a tensor that the converter has rearranged."""

import dataclasses
import re
from collections.abc import Collection

import numpy as np

from jaxpaged.io.gguf.file import GGUFFile
from jaxpaged.models.config import ModelConfig
from jaxpaged.models.mixers.delta_net import MATRIX
from jaxpaged.models.mixers.short_conv import CONV
from jaxpaged.models.weights.encoding import Values, to_floats
from jaxpaged.models.weights.forms import Shape
from pallas_kernels.formats.blocks import Quantised, array_of

_INTERLEAVED = ("llama", "mistral3", "smollm3")
_DELTA_NET = re.compile(r"layers\.(\d+)\.linear_attn\.(\w+)")
# The tensor in which two projections of one input may lie, and which of the two each is.
_MERGED = {
    "in_proj_qkv": ("attn_qkv_gate", 0),
    "in_proj_z": ("attn_qkv_gate", 1),
    "in_proj_b": ("ssm_beta_alpha", 0),
    "in_proj_a": ("ssm_beta_alpha", 1),
}


@dataclasses.dataclass(frozen=True, eq=False)
class Layout:
    """How to take a parameter out of the file's ``tensor``, which must have ``shape``."""

    tensor: str
    shape: Shape
    rows: np.ndarray  # The tensor's row for each of the parameter's.
    column_groups: np.ndarray | None = None  # The same, for equal groups of columns.

    def read(self, file: GGUFFile, rows: slice) -> Values:
        """Returns a range of the parameter's rows, as floats only if its columns move."""
        if len(file.tensors[self.tensor].shape) < len(self.shape):  # A lone row may be a vector.
            return file.read(self.tensor)[None][rows]
        wanted, order = np.unique(self.rows[rows], return_inverse=True)
        runs = np.split(wanted, np.flatnonzero(np.diff(wanted) > 1) + 1)
        values = joined([file.read(self.tensor, slice(int(x[0]), int(x[-1]) + 1)) for x in runs], 0)
        return self._with_columns_in_order(values[order])

    def _with_columns_in_order(self, values: Values) -> Values:
        if (groups := self.column_groups) is None:
            return values
        by_group = to_floats(values).reshape(len(values), len(groups), -1)
        return by_group[:, groups].reshape(values.shape)


def joined(parts: list[Values], axis: int) -> Values:
    """Concatenates along any axis but the last, as blocks if all are blocks of one type."""
    if len(parts) == 1:
        return parts[0]
    kinds = {x.kind if isinstance(x, Quantised) else None for x in parts}
    if len(kinds) == 1 and (kind := kinds.pop()):
        return Quantised(np.concatenate([*map(array_of, parts)], axis), kind)
    return np.concatenate([*map(to_floats, parts)], axis)


def layout_of(
    name: str, shape: Shape, tensor: str, file: GGUFFile, config: ModelConfig
) -> Layout | None:
    """Returns the layout of a parameter, or None if it lies in ``tensor`` as it is."""
    architecture = file.metadata["general.architecture"]
    if architecture in _INTERLEAVED and (".q_proj." in name or ".k_proj." in name):
        # A head's halves alternate: rows 0, 4, 1, 5, 2, 6, 3, 7.
        pairs = np.arange(shape[0]).reshape(-1, config.layers[0].head_dim // 2, 2)
        return Layout(tensor, shape, pairs.swapaxes(1, 2).ravel())
    if name.endswith(".shared_expert_gate.weight"):
        return Layout(tensor, shape, np.arange(1))
    if (match := _DELTA_NET.match(name)) and match[2] != "norm":
        return _delta_net(int(match[1]), match[2], shape, tensor, file.tensors, config)
    return None


def _delta_net(
    index: int, part: str, shape: Shape, tensor: str, present: Collection[str], config: ModelConfig
) -> Layout:
    state = config.kv_spec.states[index]
    (heads, key_dim, value_dim), channels = state[MATRIX].shape, state[CONV].shape[1]
    keys = channels - heads * value_dim  # The rows of the queries and keys, which stay in place.
    # The decoder has each key head's value heads together. The file has the first value head of
    # every key head, then the second, and so on.
    tiled = np.arange(heads).reshape(-1, keys // (2 * key_dim)).T.ravel()
    if part == "out_proj":
        moves = (tiled != np.arange(heads)).any() and not config.tiled_out_proj
        return Layout(tensor, shape, np.arange(shape[0]), tiled if moves else None)
    fixed = keys if part in ("in_proj_qkv", "conv1d") else 0
    rows = np.arange(shape[0])
    rows[fixed:] = rows[fixed:].reshape(heads, -1)[tiled].ravel()
    if part == "conv1d":
        return Layout(tensor, (channels, shape[-1]), rows)
    if part in _MERGED and (merged := f"blk.{index}.{_MERGED[part][0]}.weight") in present:
        sizes = (heads, heads) if "beta" in merged else (channels, heads * value_dim)
        return Layout(merged, (sum(sizes), shape[1]), rows + sizes[0] * _MERGED[part][1])
    return Layout(tensor, shape, rows)
