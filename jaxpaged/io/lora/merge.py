"""A checkpoint with a LoRA merged in, a slab at a time as it is read."""

import json
from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxpaged.errors import CheckpointError
from jaxpaged.io.hf.fused_experts import decoder_floats, decoder_shape
from jaxpaged.io.hf.source import HEAD, TABLE, StoredTensor, read_tensors
from jaxpaged.io.hf.text import read_text_assets
from jaxpaged.io.lora.adapter import Adapter
from jaxpaged.io.tensors import Checkpoint, Tensors, may_be_unused
from jaxpaged.models.config import ModelConfig
from jaxpaged.models.decoder import parameter_shapes
from jaxpaged.models.families import parse_config
from jaxpaged.models.mixers.delta_net import as_served
from jaxpaged.models.text import TextAssets
from jaxpaged.models.weights.encoding import Values, to_floats
from jaxpaged.models.weights.forms import Encoding, WeightForm


class MergedCheckpoint:
    """The ``Checkpoint`` of a base with its adapter."""

    def __init__(self, base: Checkpoint, adapter: Adapter, overrides: Mapping[str, Any]) -> None:
        self.name = f"{base.name} with {adapter.name}"
        self._base, self._adapter = base, adapter
        adapter.rename(base.config.own_name)
        frozen, self._trained, tied = adapter.frozen, adapter.trained, base.config.tied_embeddings
        if tied and (name := adapter.tied_copy(base.config.vocab_size)):
            frozen = frozen | {name: adapter.trained[name]}
            self._trained = {key: x for key, x in adapter.trained.items() if key != name}
        self._own = frozen | self._trained
        # The table and the head were one tensor, of which the adapter may hold a copy.
        copies = self._own if adapter.keeps_ties else frozen
        if tied and (shared := copies.get(TABLE) or copies.get(HEAD)):
            self._own = dict.fromkeys((TABLE, HEAD), shared) | self._own
        if base.config.clamping:
            self._own = {
                k: x._replace(shape=decoder_shape(k, x.shape)) for k, x in self._own.items()
            }
        self.config = self._adapted(base.config)
        # What each parameter starts from: a tensor of the adapter, or one of the base by its name.
        in_base = {HEAD: TABLE} if tied else {}
        self._sources: dict[str, StoredTensor | str] = {
            name: self._own.get(name) or in_base.get(name, name)
            for name in parameter_shapes(self.config)
        }
        self._check_names(overrides)
        self._check_shapes()

    def encodings(self) -> dict[str, Encoding]:
        return self._encodings(self._base.encodings())

    def text(self) -> TextAssets:
        base = self._base.text()
        text = read_text_assets(self._adapter.files, base)
        if past := [x for x in text.end_tokens - base.end_tokens if x >= self.config.vocab_size]:
            raise CheckpointError(
                f"{self._adapter.name} ends a reply with the token {min(past)}, but holds no "
                f"embeddings beyond the {self.config.vocab_size} of {self._base.name}: use the "
                "resized base that it was trained on, or save it with save_embedding_layers=True"
            )
        return text

    def tensors(self, form: WeightForm, untied: bool = False) -> Tensors:
        base = self._base.tensors(form, untied=not self.config.tied_embeddings)

        def read(name: str, rows: slice) -> Values:
            x = self._sources[name]
            values = base.read(x, rows) if isinstance(x, str) else self._read_own(name, rows)
            if name not in self._adapter.updates:
                return values
            merged = as_served(name, self._adapter.updates[name].read(rows), self.config)
            merged += to_floats(values).astype(np.float32, copy=False)
            return merged

        shapes, encodings = self._of_sources("shape", base.shapes), self._encodings(base.encodings)
        return Tensors(shapes=shapes, encodings=encodings, read=read)

    def _read_own(self, name: str, rows: slice) -> np.ndarray:
        [values] = read_tensors([self._own[name]], rows)
        return (
            decoder_floats(name, values)
            if self.config.clamping
            else as_served(name, values, self.config)
        )

    def _of_sources(self, field: str, base: Mapping[str, Any]) -> dict[str, Any]:
        """Returns each source's shape or dtype, and leaves out what the base's files lack."""
        return {
            name: base[x] if isinstance(x, str) else getattr(x, field)
            for name, x in self._sources.items()
            if not isinstance(x, str) or x in base
        }

    def _encodings(self, base: Mapping[str, Encoding]) -> dict[str, Encoding]:
        merged = dict.fromkeys(self._adapter.updates, np.dtype(np.float32))
        return self._of_sources("dtype", base) | merged

    def _adapted(self, config: ModelConfig) -> ModelConfig:
        changes: dict[str, Any] = {}
        table = self._own.get(TABLE)
        if table and table.shape[1:] == (config.hidden_size,) and table.shape[0] > 0:
            changes["vocab_size"] = table.shape[0]  # Tokens may have been added.
        # Unless told otherwise, peft trains each end of a tied model apart from the other.
        edited = self._adapter.updates.keys() | self._trained.keys()
        if edited & {TABLE, HEAD} and not self._adapter.keeps_ties:
            changes["tie_word_embeddings"] = False
        return parse_config(json.loads(config.source or "{}"), changes) if changes else config

    def _check_names(self, overrides: Mapping[str, Any]) -> None:
        updates, depth = self._adapter.updates, len(self.config.layers)
        for name in sorted((self._own.keys() | updates.keys()) - self._sources.keys()):
            is_tied_copy = name == HEAD and (HEAD not in updates or TABLE in updates)
            if not is_tied_copy and not may_be_unused(name, self.config, overrides):
                raise self._mismatch(f"it has a tensor for {name}, which that model lacks")
        last = [name for name in self._sources if name.startswith(f"layers.{depth - 1}.")]
        expected = list(filter(self._adapter.targets, map(self.config.stored_name, last)))
        if expected and not updates.keys() & last:
            raise self._mismatch(f"it targets {expected[0]}, but has nothing for that layer")

    def _check_shapes(self) -> None:
        found = self._of_sources("shape", parameter_shapes(self._base.config))
        for name, shape in parameter_shapes(self.config).items():
            if found[name] != shape and name not in self._own:
                raise self._mismatch(f"it resizes the vocabulary, but has no {name}")
            update = self._adapter.updates.get(name)
            for given in (found[name], update.shape if update else shape):
                if given != shape:
                    raise self._mismatch(f"its {name} has shape {given}, and the model's {shape}")

    def _mismatch(self, cause: str) -> CheckpointError:
        adapter = self._adapter
        return CheckpointError(
            f"{adapter.name} is not a plain LoRA for {self._base.name}: {cause}; use the base "
            f"that it was trained on ({adapter.base or 'it names none'}), or merge it with peft"
        )
