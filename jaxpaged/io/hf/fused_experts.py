"""gpt-oss's experts, as its safetensors hold them: transposed floats, or MXFP4 in two tensors.

Either way, a row of the gate and one of the up projection alternate. The decoder has all of the
gate's rows first.
"""

import re
from collections.abc import Mapping

import numpy as np

from jaxpaged.errors import CheckpointError
from jaxpaged.io.hf.source import StoredTensor, read_bytes
from jaxpaged.io.tensors import Tensors
from jaxpaged.models.weights.encoding import Values
from jaxpaged.models.weights.forms import Shape
from pallas_kernels.formats.blocks import BlockType, Quantised

MATRIX = re.compile(r"layers\.\d+\.mlp\.experts\.(gate_up|down)_proj")
_BLOCKS, _SCALES = "_blocks", "_scales"
_MXFP4 = BlockType.MXFP4


def with_decoder_layout(plain: Tensors, stored: Mapping[str, StoredTensor]) -> Tensors:
    """Returns the tensors of a checkpoint, with its experts as the decoder takes them."""
    shapes, encodings = dict(plain.shapes), dict(plain.encodings)
    for name, tensor in stored.items():
        shapes[name] = decoder_shape(name, tensor.shape)
        if name.endswith(_BLOCKS) and MATRIX.fullmatch(matrix := name.removesuffix(_BLOCKS)):
            _check_pair(tensor, stored.get(matrix + _SCALES))
            count, outputs, blocks, _ = tensor.shape
            shapes[matrix], encodings[matrix] = (count, outputs, blocks * _MXFP4.weights), _MXFP4

    def read(name: str, rows: slice) -> Values:
        if encodings[name] is _MXFP4:
            codes, scales = (read_bytes(stored[name + part], rows) for part in (_BLOCKS, _SCALES))
            return Quantised.from_bytes(_gate_first(name, _as_gguf_blocks(codes, scales)), _MXFP4)
        values = plain.read(name, rows)
        assert isinstance(values, np.ndarray)
        return decoder_floats(name, values)

    return Tensors(shapes=shapes, encodings=encodings, read=read)


def decoder_shape(name: str, stored: Shape) -> Shape:
    """Returns the shape that ``decoder_floats`` gives to a tensor."""
    if not MATRIX.fullmatch(name) or len(stored) != 3:
        return stored
    count, inputs, outputs = stored
    return count, outputs, inputs


def decoder_floats(name: str, stored: np.ndarray) -> np.ndarray:
    """Returns any float tensor of gpt-oss, or some of its experts, as the decoder takes it."""
    return _gate_first(name, stored.swapaxes(1, 2) if MATRIX.fullmatch(name) else stored)


def _check_pair(codes: StoredTensor, scales: StoredTensor | None) -> None:
    is_sound = scales and (codes.kind, scales.kind) == ("U8", "U8") and len(scales.shape) == 3
    if not (scales and is_sound and codes.shape == (*scales.shape, _MXFP4.weights // 2)):
        raise CheckpointError(
            f"tensor {codes.key} of {codes.path} is not MXFP4, which is bytes of the shape "
            "[experts, rows, blocks, 16] beside a byte of _scales for each block: download it again"
        )


def _gate_first(name: str, values: np.ndarray) -> np.ndarray:
    if ".experts.gate_up_proj" not in name:
        return values
    return np.concatenate([values[:, ::2], values[:, 1::2]], axis=1)


def _as_gguf_blocks(codes: np.ndarray, scales: np.ndarray) -> np.ndarray:
    """Returns each row's bytes. Here a byte has neighbours, and in GGUF weights 16 apart."""
    nibbles = np.stack([codes & 15, codes >> 4], axis=-1).reshape(*scales.shape, 2, -1)
    blocks = np.concatenate([scales[..., None], nibbles[..., 0, :] | nibbles[..., 1, :] << 4], -1)
    return blocks.reshape(*scales.shape[:2], -1)
