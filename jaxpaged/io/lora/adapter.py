"""A PEFT LoRA folder: its config, and what it does to each parameter."""

import dataclasses
import math
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from jaxpaged import validate
from jaxpaged.errors import CheckpointError
from jaxpaged.io.hf import source
from jaxpaged.io.hf.files import Files, blaming
from jaxpaged.io.hf.source import StoredTensor
from jaxpaged.models.settings import Settings
from jaxpaged.models.weights.forms import Shape

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
_MODEL_WEIGHTS = source.SINGLE, source.INDEX
_MERGE_IT = "merge it with peft's merge_and_unload, and load the result"
# Under these keys, and any `use_*` but rsLoRA's, an adapter is more than a product to add.
_VARIANT = re.compile(
    r"use_(?!rslora$).*|(arrow|kasa|monteclora)_config|alora_invocation_tokens|layer_replication"
    r"|lora_bias|target_parameters|trainable_token_indices"
)
# Other initialisations, such as PiSSA, OLoRA and LoftQ, train beside a base that they have changed.
_PLAIN_INITS = ("true", "false", "gaussian", "eva", "orthogonal", "nora")
_KEY = re.compile(r"(?:base_model\.model\.)?(?P<path>(?:model\.|language_model\.)*(?P<name>.*))")
# A state dict that was saved as it stood has the adapter's name, mostly "default", in its keys.
_FACTOR = re.compile(r"\.lora_(?:([AB])(?:\.\w+)?\.weight|embedding_([AB])(?:\.\w+)?)$")
_TRAINED_COPY = re.compile(r"\.modules_to_save(?:\.\w+)?(?=\.(?:weight|bias)$)")
_FROZEN_COPY = re.compile(r"\.(?:base_layer|original_module)(?=\.)")
_OTHER_TOWER = re.compile(r"[^.]*(vision|visual|audio|multi_modal)|mtp\.")

_HUB_ID = re.compile(r"(\w[\w.-]*)/(\w[\w.-]*)(?::.*|/.*\.gguf)?", re.IGNORECASE)
_PACKAGINGS = (
    r"gguf|hf|mlx|mtp|bnb|awq|gptq|hqq|exl\d|auto-?round|quanti[sz]ed|i1|imat(rix)?",
    r"(ud-)?[it]?q\d[\w-]*|\d+-?bits?|\d+(\.\d+)?bpw|gs?(32|64|128)|b?fp?(16|32)|nf4",
    r"(int[2-8]|(nv|mx)?fp[468]|w\d+a(fp)?\d+)([-_](dynamic|static|block|e\dm\d))*",
)
_PACKAGING = re.compile(rf"(?<![a-z\d])({'|'.join(_PACKAGINGS)})(?![a-z\d])")
# A copy's name may have or lack these, whoever publishes it.
_MAKERS = {"google", "huggingfacetb", "meta", "mistralai", "unsloth"}


@dataclasses.dataclass(frozen=True)
class LowRank:
    """Adds ``scale * b @ a`` to a matrix, or the transpose of that to an embedding table."""

    a: StoredTensor
    b: StoredTensor
    scale: float
    transposed: bool

    @property
    def shape(self) -> Shape:
        shape = self.b.shape[0], self.a.shape[1]
        return shape[::-1] if self.transposed else shape

    def read(self, rows: slice) -> np.ndarray:
        """Returns what it adds to these rows, in float32."""
        a, b = (x.astype(np.float32) for x in source.read_tensors([self.a, self.b]))
        left, right = (a.T, b.T) if self.transposed else (b, a)
        return left[rows] * np.float32(self.scale) @ right


def is_adapter(files: Files) -> bool:
    """Returns whether the files hold an adapter, and no weights of a whole model."""
    if not files.find("config.json"):
        return files.find(CONFIG) is not None
    if any(map(files.is_here, _MODEL_WEIGHTS)) or not files.find(CONFIG):
        return False
    return not any(map(files.has, _MODEL_WEIGHTS))


def adapter_inside(path: str | os.PathLike[str]) -> "Adapter | None":
    """Returns the adapter that was saved into the local folder of its own base, if any."""
    if not os.path.isfile(Path(os.path.expanduser(path), CONFIG)):
        return None
    files = Files(path)
    base = files.json(CONFIG).get("base_model_name_or_path")
    is_own = isinstance(base, str) and os.path.isdir(base) and os.path.samefile(base, files.folder)
    return Adapter(files) if is_own else None


class Adapter:
    """A PEFT LoRA, with its tensors under the decoder's names. Opening it reads no values."""

    def __init__(self, files: Files) -> None:
        self.name, self.files = files.name, files
        self.updates: dict[str, LowRank] = {}
        self.trained: dict[str, StoredTensor] = {}  # Whole tensors, as from modules_to_save.
        self.frozen: dict[str, StoredTensor] = {}  # Copies of the base's, perhaps resized.
        files.require(CONFIG, "give the folder or hub id of a PEFT LoRA")
        self._settings = s = Settings(files.json(CONFIG))
        with blaming(f"cannot use the {CONFIG} of {self.name}", "correct the file", re.error):
            self._check_kind()
            self.base, self.base_revision = s.text("base_model_name_or_path"), s.text("revision")
            self.keeps_ties = s.flag("ensure_weight_tying")
            if not files.find(WEIGHTS) and files.has(pickle := "adapter_model.bin"):
                raise CheckpointError(
                    f"{self.name} has only {pickle}, a pickle, which could run code: "
                    "save it again with safe_serialization=True"
                )
            self._classify(source.list_tensors(files.require(WEIGHTS)))

    def rename(self, own_name: Callable[[str], str]) -> None:
        """Gives its tensors the decoder's names, where a family's checkpoints have others."""
        self.updates = {own_name(name): x for name, x in self.updates.items()}
        self.trained = {own_name(name): x for name, x in self.trained.items()}
        self.frozen = {own_name(name): x for name, x in self.frozen.items()}

    def targets(self, name: str) -> bool:
        """Returns whether ``target_modules`` lists this parameter, with no exceptions."""
        s = self._settings
        listed = s.values.get("target_modules")
        if not isinstance(listed, list) or s.has("layers_to_transform") or s.has("exclude_modules"):
            return False
        return any(name.endswith(f".{module}.weight") for module in listed)

    def tied_copy(self, vocab_size: int) -> str | None:
        """Returns the name under which a trainer saved a tied embedding, if it saved only one."""
        names = [x for x in (source.TABLE, source.HEAD) if x in self.trained]
        if len(names) != 1 or self.trained[names[0]].shape[:1] < (vocab_size,):
            return None
        # PEFT trains an untied copy of each module in `modules_to_save`.
        listed, module = self._settings.values.get("modules_to_save"), names[0].partition(".")[0]
        is_listed = isinstance(listed, list) and any(str(x).endswith(module) for x in listed)
        return None if is_listed or _TRAINED_COPY.search(self.trained[names[0]].key) else names[0]

    def check_base_name(self, given: str) -> None:
        """Raises if ``given`` differs from its base's id in more than owner and quantisation."""
        # A local path never differs, since a copy may have any name.
        names = map(_HUB_ID.fullmatch, (self.base or "", given))
        ids = [x for x in names if x and not os.path.exists(x[0])]
        # Those who publish a copy often put the first owner's name in it, or their own.
        owners = {word for x in ids for word in _words(x[1]) if word.isalpha()}
        if len({_words(x[2]) - owners - _MAKERS for x in ids}) > 1:
            raise CheckpointError(
                f"{self.name} was trained on {self.base}, not {given}: use that base, "
                "or to merge it into this one all the same, give this one's local path"
            )

    def _check_kind(self) -> None:
        s = self._settings
        if (kind := s.get("peft_type", None, validate.text)) != "LORA":
            raise CheckpointError(
                f"{self.name} is a {kind} adapter, and only LORA is merged: use a LoRA, "
                f"or if its kind allows, {_MERGE_IT}"
            )
        if keys := [key for key, value in s.values.items() if value and _VARIANT.fullmatch(key)]:
            raise CheckpointError(
                f"{self.name} is not a plain LoRA, since it sets {', '.join(keys)}: {_MERGE_IT}"
            )
        if str(init := s.values.get("init_lora_weights", True)).lower() not in _PLAIN_INITS:
            raise CheckpointError(
                f"{self.name} has init_lora_weights={init!r}, so it may have been trained beside "
                f"a changed base: {_MERGE_IT}"
            )

    def _classify(self, tensors: list[StoredTensor]) -> None:
        factors: dict[tuple[str, str], dict[str, StoredTensor]] = {}
        keys: dict[str, str] = {}
        for tensor in tensors:
            tensor.check_is_float()
            key: Any = _KEY.match(source.unwrapped(tensor.key))
            path, name = key["path"], key["name"]
            unnamed = _TRAINED_COPY.sub(".modules_to_save", _FACTOR.sub(r".lora_\1\2", name))
            if (other := keys.setdefault(unnamed, tensor.key)) != tensor.key:
                raise source.named_twice(self.name, other, tensor.key)
            if _OTHER_TOWER.match(name):
                continue
            if factor := _FACTOR.search(name):
                module = _FACTOR.sub("", path), _FACTOR.sub("", name)
                factors.setdefault(module, {})[factor[1] or factor[2]] = tensor
            elif _FROZEN_COPY.search(name):
                self.frozen[_FROZEN_COPY.sub("", name)] = tensor
            elif _TRAINED_COPY.search(name):  # peft may save it under the plain name as well.
                self.trained[_TRAINED_COPY.sub("", name)] = tensor
            else:
                self.trained.setdefault(name, tensor)
        for (path, name), pair in factors.items():
            self.updates[f"{name}.weight"] = self._low_rank(path, pair)
        if not self.updates and not self.trained:
            raise CheckpointError(f"{self.name} has no tensor for a text model: save it again")

    def _low_rank(self, module: str, pair: dict[str, StoredTensor]) -> LowRank:
        if len(pair) < 2:
            cause = f"{module} has only its factor {min(pair)}"
            raise CheckpointError(f"{self.name} is incomplete, as {cause}: save it again")
        a, b, s = pair["A"], pair["B"], self._settings
        ranks, key = self._setting_for(module, "rank_pattern", "r")
        rank = ranks.size(key, 8)
        alphas, key = self._setting_for(module, "alpha_pattern", "lora_alpha")
        alpha = alphas.get(key, 8, validate.number)
        if (a.shape[:-1], b.shape[1:]) != ((rank,), (rank,)):
            raise ValueError(f"{module} has rank {rank}, but factors of {a.shape} and {b.shape}")
        scale = alpha / (math.sqrt(rank) if s.flag("use_rslora") else rank)
        return LowRank(a=a, b=b, scale=scale, transposed=not a.key.endswith(".weight"))

    def _setting_for(self, module: str, patterns: str, default: str) -> tuple[Settings, str]:
        """Returns the first pattern that matches the module, as in PEFT, or else the default."""
        section = self._settings.section(patterns)
        for pattern in section.values:
            if re.search(rf"(?:^|\.)(?:{pattern})$", module):
                return section, pattern
        return self._settings, default


def _words(name: str) -> frozenset[str]:
    return frozenset(re.findall(r"[a-z]+|\d+(?:\.\d+)?", _PACKAGING.sub("", name.lower())))
