"""The protocol that each format of checkpoint implements."""

from collections.abc import Collection, Mapping
from typing import Protocol

from jaxpaged.io.tensors import TensorSource
from jaxpaged.models.config import ModelConfig
from jaxpaged.models.text import TextAssets
from jaxpaged.models.weights.forms import Encoding, WeightForm


class Checkpoint(Protocol):
    """An open checkpoint. Its config has been checked, and no weights have been read."""

    name: str
    config: ModelConfig

    def encodings(self) -> Mapping[str, Encoding]:
        """Returns how each parameter is stored, as far as the headers tell."""

    def text(self) -> TextAssets: ...

    def tensors(self, form: WeightForm, reread: Collection[str] = ()) -> TensorSource:
        """Opens the weights. Only those in ``reread`` may be read more than once."""
