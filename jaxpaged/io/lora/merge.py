"""A checkpoint with a LoRA merged in, a slab at a time as it is read."""

import dataclasses
import json
import re
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from jaxpaged.errors import CheckpointError
from jaxpaged.io.hf.source import HEAD, TABLE
from jaxpaged.io.hf.text import read_text_assets
from jaxpaged.io.lora.adapter import Adapter, LowRank, StoredTensor
from jaxpaged.io.opened import Checkpoint
from jaxpaged.io.tensors import TensorSource
from jaxpaged.models.config import ModelConfig
from jaxpaged.models.decoder import parameter_shapes
from jaxpaged.models.families import parse_config
from jaxpaged.models.text import TextAssets
from jaxpaged.models.weights.encoding import Values, to_floats
from jaxpaged.models.weights.forms import Encoding, WeightForm

_LAYER = re.compile(r"layers\.(\d{1,9})\.(self_attn\.[kv]_)?")


@dataclasses.dataclass(frozen=True)
class _MergeRule:
    """How to make a parameter: the adapter's tensor or the base's name, and what to add."""

    start: StoredTensor | str
    update: LowRank | None

    def encoding(self, base: Mapping[str, Encoding]) -> Encoding:
        if self.update:
            return np.dtype(np.float32)
        return base[self.start] if isinstance(self.start, str) else self.start.dtype


class MergedCheckpoint:
    """A base with its adapter. With ``first_layers``, the adapter may have more layers."""

    def __init__(self, base: Checkpoint, adapter: Adapter, first_layers: bool) -> None:
        self.name = f"{base.name} with {adapter.name}"
        self._base, self._adapter = base, adapter
        frozen, self._trained = adapter.frozen, adapter.trained
        if base.config.tied_embeddings and (name := _lone_copy(adapter, base.config.vocab_size)):
            frozen = frozen | {name: adapter.trained[name]}
            self._trained = {key: x for key, x in adapter.trained.items() if key != name}
        self._own = frozen | self._trained
        if base.config.tied_embeddings:
            # The table and the head were one tensor, of which the adapter may hold a copy.
            shared = frozen.get(TABLE) or frozen.get(HEAD)
            if adapter.keeps_ties:
                shared = self._own.get(TABLE) or self._own.get(HEAD)
            self._own = (dict.fromkeys((TABLE, HEAD), shared) if shared else {}) | self._own
        self.config = self._adapted(base.config)
        self._rules = {name: self._rule(name) for name in parameter_shapes(self.config)}
        self._check_names(first_layers)
        self._check_shapes()

    def encodings(self) -> dict[str, Encoding]:
        base = self._base.encodings()
        return {name: rule.encoding(base) for name, rule in self._rules.items()}

    def text(self) -> TextAssets:
        base = self._base.text()
        text = read_text_assets(self._adapter.files, {}, base)
        if past := [x for x in text.end_tokens - base.end_tokens if x >= self.config.vocab_size]:
            raise CheckpointError(
                f"{self._adapter.name} ends a reply with the token {min(past)}, but holds no "
                f"embeddings beyond the {self.config.vocab_size} of {self._base.name}: use the "
                "resized base that it was trained on, or save it with save_embedding_layers=True"
            )
        return text

    def tensors(self, form: WeightForm, reread: Collection[str] = ()) -> TensorSource:
        untied = self._base.config.tied_embeddings and not self.config.tied_embeddings
        base = self._base.tensors(form, {*reread, TABLE} if untied else reread)
        return _MergedSource(self.name, base, self._adapter, self._rules)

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

    def _rule(self, name: str) -> _MergeRule:
        in_base = TABLE if name == HEAD and self._base.config.tied_embeddings else name
        return _MergeRule(self._own.get(name, in_base), self._adapter.updates.get(name))

    def _check_names(self, first_layers: bool) -> None:
        updates, layers = self._adapter.updates, self.config.layers
        for name in sorted((self._own.keys() | updates.keys()) - self._rules.keys()):
            if layer := _LAYER.match(name):
                index = int(layer[1])
                # A layer that borrows another's cache may still have had K and V weights.
                is_spare = index < len(layers) and layer[2] and layers[index].donor is not None
                if is_spare or (first_layers and index >= len(layers)):
                    continue
            if name != HEAD or (name in updates and TABLE not in updates):
                raise self._mismatch(f"it has a tensor for {name}, which that model lacks")
        last = [name for name in self._rules if name.startswith(f"layers.{len(layers) - 1}.")]
        expected = list(filter(self._adapter.targets, last))
        if expected and not updates.keys() & last:
            raise self._mismatch(f"it targets {expected[0]}, but has nothing for that layer")

    def _check_shapes(self) -> None:
        in_base = parameter_shapes(self._base.config)
        for name, shape in parameter_shapes(self.config).items():
            start, update = self._rules[name].start, self._rules[name].update
            found = in_base[start] if isinstance(start, str) else start.shape
            if found != shape and isinstance(start, str):
                raise self._mismatch(f"it resizes the vocabulary, but has no {name}")
            for given in (found, update.shape if update else shape):
                if given != shape:
                    raise self._mismatch(f"its {name} has shape {given}, and the model's {shape}")

    def _mismatch(self, cause: str) -> CheckpointError:
        adapter = self._adapter
        return CheckpointError(
            f"{adapter.name} is not a plain LoRA for {self._base.name}: {cause}; use the base "
            f"that it was trained on ({adapter.base or 'it names none'}), or merge it with peft"
        )


def _lone_copy(adapter: Adapter, vocab_size: int) -> str | None:
    """Returns the name of the table or the head, if a tied tensor was saved under just one."""
    names = [x for x in (TABLE, HEAD) if x in adapter.trained]
    if len(names) != 1 or adapter.trains_apart(names[0]):
        return None
    return names[0] if adapter.trained[names[0]].shape[:1] >= (vocab_size,) else None


class _MergedSource:
    """A ``TensorSource`` around the base's."""

    def __init__(
        self, name: str, base: TensorSource, adapter: Adapter, rules: Mapping[str, _MergeRule]
    ) -> None:
        self.name, self._base, self._adapter = name, base, adapter
        # What the base's files lack is left out, for the loader to name.
        self._rules = {
            key: x
            for key, x in rules.items()
            if isinstance(x.start, StoredTensor) or x.start in base.shapes
        }
        self.shapes = {
            key: base.shapes[x.start] if isinstance(x.start, str) else x.start.shape
            for key, x in self._rules.items()
        }
        self.encodings = {key: x.encoding(base.encodings) for key, x in self._rules.items()}

    def read(self, name: str, rows: slice) -> Values:
        start, update = self._rules[name].start, self._rules[name].update
        if isinstance(start, str):
            values = self._base.read(start, rows)
        else:
            values = self._adapter.read(start, rows)
        if update is None:
            return values
        merged = self._adapter.delta(update, rows)
        merged += to_floats(values).astype(np.float32, copy=False)
        return merged
