"""Checks what ``--output`` names, before anything is written there."""

import os
import re
from pathlib import Path

# These stand for whatever the shell has opened, even if that is an ordinary file.
_DESCRIPTOR = re.compile(r"/dev/std(out|err)|(/dev|/proc/[\w-]+)/fd/\d+")
# They go by name, since a model may be in the hub's cache, or be named only by an adapter.
_MODEL_FILES = (
    *("*.safetensors", "*.safetensors.index.json", "*.gguf", "*.jinja", "*.py", "jaxpaged.json"),
    *("config.json", "adapter_config.json", "generation_config.json", "chat_template.json"),
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "tekken.json"),
    *("tokenizer.model", "vocab.json", "processor_config.json", "added_tokens.json"),
)
RESUME = "Its lines are kept: go on with --resume"


def is_stream(path: Path) -> bool:
    """Returns whether it is a pipe, a device or a descriptor, which cannot be read back."""
    is_descriptor = _DESCRIPTOR.fullmatch(os.path.abspath(path))
    return bool(is_descriptor) or (path.exists() and not path.is_file())


def check_path(path: Path, *inputs: str | Path) -> None:
    """Raises unless the path names a file that the command does not read, whatever the flags."""
    # Both, since `resolve` follows a link, but also goes through a folder that is not there.
    names = () if is_stream(path) else (path, path.resolve())
    if path.is_dir() or not all(name.parent.is_dir() for name in names):
        raise ValueError(f"--output {path} must name a file in a folder that exists")
    check_not_read(path, *inputs)
    if path.is_file() and any(name.match(x) for name in names for x in _MODEL_FILES):
        raise ValueError(f"{path} has the name of a model's or a policy's file: choose another")


def check_not_read(path: Path, *inputs: str | Path) -> None:
    for source in filter(os.path.exists, inputs):
        if path.is_file() and path.samefile(source):
            raise ValueError(f"{path} is the input file {source}: write somewhere else")
