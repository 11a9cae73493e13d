"""A built-in model's weights, config and tokenizer, stored through Orbax."""

import json
import os
from collections.abc import Mapping
from typing import Any, cast

import numpy as np
from flax import nnx

from jaxpaged.device.memory import host_memory
from jaxpaged.device.sharding import to_host
from jaxpaged.errors import CheckpointError
from jaxpaged.io.hf.source import TABLE
from jaxpaged.io.saved.archive import damaged, open_archive, write_archive
from jaxpaged.io.tensors import Tensors
from jaxpaged.models.computation import computes_as_built
from jaxpaged.models.config import ModelConfig
from jaxpaged.models.decoder import Decoder, parameter_shapes
from jaxpaged.models.families import parse_config
from jaxpaged.models.text import TextAssets
from jaxpaged.models.weights.encoding import Values
from jaxpaged.models.weights.forms import Encoding, WeightForm, encoding_of
from jaxpaged.models.weights.sources import Weights, named_weights
from jaxpaged.text.tokenizer import Tokenizer, contents_of
from pallas_kernels.formats.blocks import BlockType, Quantised, array_of, is_quantised


def save_model(model: Decoder, path: str | os.PathLike[str]) -> None:
    """Saves a model's config, weights and tokenizer in a folder that ``load_model`` reads.

    Args:
        model: A model from ``load_model`` or ``init_model``, trained or not. Its matrices are
            written as they are held. On a mesh of several hosts, each must make this call.
        path: A new path, an empty folder or an earlier saved model, which is replaced atomically.

    Raises:
        TypeError: If the model is not of a built-in family.
        ValueError: If its config or layers were changed in a way that a save would lose.
        CheckpointError: If something other than a saved model is at ``path``.
        OSError: If the disk is full. Any earlier save is kept.
    """
    if not isinstance(model, Decoder):
        raise TypeError(
            "save_model stores the built-in families: use Orbax for a model of your own"
        )
    config, text = json.loads(model.config.source or "{}"), model.text
    if not config or parse_config(config) != model.config.on_mesh(None):
        raise ValueError("this config was edited by hand, so it cannot be saved: use overrides")
    _check_unmodified(model)
    contents = {
        "config": config,
        "tokenizer": text.tokenizer and contents_of(text.tokenizer),
        "end_tokens": sorted(text.end_tokens),
        "sampling_defaults": text.sampling_defaults,
    }
    weights = named_weights(model)
    arrays = {name: to_host(array_of(x)) for name, x in weights.items()}
    if blocks := {name: x.kind.name for name, x in weights.items() if is_quantised(x)}:
        contents["blocks"] = blocks
        arrays |= {name: np.ascontiguousarray(arrays[name]).view(np.uint8) for name in blocks}
    write_archive(path, "model", contents, arrays, model.kv_spec.mesh)


def _check_unmodified(model: Decoder) -> None:
    """Raises unless the config and the weights, which are all that is saved, give this model."""
    form, dtype = model.form, model.dtype.name
    blank = Weights(lambda _, shape: cast(Any, np.broadcast_to(0, shape)), form=form, dtype=dtype)
    ours, plain = _description(model), _description(Decoder(model.config, blank))
    for name in sorted(plain, key=len) + sorted(ours.keys() - plain.keys()):
        if ours.get(name) != plain.get(name):
            raise ValueError(
                f"this model's {name} is {ours.get(name, 'missing')}, where its config gives "
                f"{plain.get(name, 'nothing')}, and a save would lose that: merge the edit into "
                "the weights, or save the module with Orbax"
            )
    if not computes_as_built(model):
        raise ValueError(
            "this model computes something else than its config and weights give, as a subclass or "
            "a replaced method does, and a save would lose that: save the module with Orbax"
        )


def _description(model: Decoder) -> dict[str, Any]:
    """Returns the shape of each weight, and the class and settings of each layer."""
    described: dict[str, Any] = {name: x.shape for name, x in named_weights(model).items()}
    for path, node in nnx.iter_graph(model):
        if path and isinstance(node, nnx.Module) and not isinstance(node, nnx.Dropout | nnx.Rngs):
            described[name := ".".join(map(str, path))] = f"a {type(node).__name__}"
            settings = {k: x for k, x in vars(node).items() if isinstance(x, int | float | str)}
            described |= {f"{name}.{k}": x for k, x in settings.items() if not k.startswith("_")}
    return described


class SavedModel:
    """The ``Checkpoint`` of a folder that ``save_model`` wrote."""

    def __init__(self, path: str | os.PathLike[str], overrides: Mapping[str, Any]) -> None:
        self._archive = open_archive(path, "model")
        self.name = str(self._archive.folder)
        contents = self._archive.contents
        try:
            parse_config(contents["config"])
            tokenizer = contents["tokenizer"] and Tokenizer(**contents["tokenizer"])
            ends = frozenset(contents["end_tokens"])
            defaults = dict(contents["sampling_defaults"])
            if biases := defaults.get("logit_bias"):  # JSON has made its keys strings.
                defaults["logit_bias"] = {int(token): bias for token, bias in biases.items()}
            self._text = TextAssets(tokenizer, end_tokens=ends, sampling_defaults=defaults)
            self.blocks = {name: BlockType[x] for name, x in contents.get("blocks", {}).items()}
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise damaged(self._archive.folder, error) from error
        self.config: ModelConfig = parse_config(contents["config"], overrides)

    def encodings(self) -> dict[str, Encoding]:
        encodings: dict[str, Encoding] = {**self._archive.dtypes(), **self.blocks}
        for name in parameter_shapes(self.config):
            if name not in encodings:
                raise CheckpointError(f"{self.name} has no tensor {name}: check any overrides")
        return encodings

    def text(self) -> TextAssets:
        return self._text

    def tensors(self, form: WeightForm, untied: bool = False) -> Tensors:
        arrays: dict[str, Any] = self._archive.arrays(host_memory())
        try:
            for name, kind in self.blocks.items():
                rows = arrays[name].reshape(*arrays[name].shape[:-2], -1)
                arrays[name] = Quantised.from_bytes(rows, kind)
        except (KeyError, ValueError) as error:
            raise damaged(self._archive.folder, error) from error
        shapes = {name: x.shape for name, x in arrays.items()}
        encodings = {name: encoding_of(x) for name, x in arrays.items()}

        def read(name: str, rows: slice) -> Values:
            # An array is freed after its last rows, so that the weights are never held twice.
            is_shared = name == TABLE and untied and self.config.tied_embeddings
            is_done = rows.stop >= shapes[name][0] and not is_shared
            return (arrays.pop(name) if is_done else arrays[name])[rows]

        return Tensors(shapes=shapes, encodings=encodings, read=read)
