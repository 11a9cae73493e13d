"""What every kind of checkpoint offers once it is open."""

from collections.abc import Collection, Mapping
from typing import Protocol

from jaxpaged.io.tensors import TensorSource
from jaxpaged.models.config import ModelConfig
from jaxpaged.models.text import TextAssets
from jaxpaged.models.weights.forms import Encoding, WeightForm


class Checkpoint(Protocol):
    """Opening one refuses a config that cannot run, and reads no weights."""

    name: str
    config: ModelConfig

    def encodings(self) -> Mapping[str, Encoding]:
        """How each parameter is stored, as far as can be told without the weights."""

    def text(self) -> TextAssets: ...

    def tensors(self, form: WeightForm, reread: Collection[str] = ()) -> TensorSource:
        """For a model in ``form``. Only the tensors in ``reread`` may be read more than once."""
