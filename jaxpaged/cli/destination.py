"""What ``--output`` may name, and keeping it for one command at a time."""

import contextlib
import os
import re
from collections.abc import Iterator
from pathlib import Path

# These stand for whatever the shell has opened, even if that is an ordinary file.
_DESCRIPTOR = re.compile(r"/dev/std(out|err)|(/dev|/proc/[\w-]+)/fd/\d+")
# By name, since a model may be read from the hub's cache, or through an adapter that names it.
_MODEL_FILES = (
    *("*.safetensors", "*.safetensors.index.json", "*.gguf", "*.jinja", "*.py", "jaxpaged.json"),
    *("config.json", "adapter_config.json", "generation_config.json", "chat_template.json"),
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "tekken.json"),
    *("tokenizer.model", "vocab.json", "processor_config.json", "added_tokens.json"),
)


def is_stream(path: Path) -> bool:
    """A pipe or a device, or stdout by name. It is only ever added to, and cannot be read back."""
    is_descriptor = _DESCRIPTOR.fullmatch(os.path.abspath(path))
    return bool(is_descriptor) or (path.exists() and not path.is_file())


def check_not_read(path: Path, *sources: Path | None) -> None:
    """Refuses a file that the command reads, whatever the flags say."""
    if not path.is_file():
        return
    for source in sources:
        if source and source.exists() and path.samefile(source):
            raise ValueError(f"{path} is the input file {source}: write somewhere else")
    names = () if is_stream(path) else (path, path.resolve())
    if any(name.match(pattern) for name in names for pattern in _MODEL_FILES):
        raise ValueError(f"{path} has the name of a model's or a policy's file: choose another")


def check_empty(path: Path, can_resume: bool = True) -> None:
    if path.exists() and path.stat().st_size:
        resuming = "go on from it with --resume, " if can_resume else ""
        raise ValueError(
            f"--output {path} is not empty: {resuming}replace it with --overwrite, "
            "or choose another name"
        )


@contextlib.contextmanager
def claim(path: Path) -> Iterator[None]:
    """Raises at once if another command has it.

    The lock is a file beside it, so that it still holds while the output is being replaced.
    """
    from filelock import FileLock, Timeout  # Slow to import.

    real = path.resolve()
    marker = real.with_name(f".{real.name}.lock")
    with contextlib.ExitStack() as stack:
        try:
            stack.enter_context(FileLock(marker, timeout=0))
        except Timeout:
            raise ValueError(
                f"another command is writing {path}: wait for it, or choose another --output"
            ) from None
        except OSError as error:
            raise OSError(
                f"cannot write {marker}: {error.strerror}. Choose another --output"
            ) from None
        try:
            yield
        finally:
            with contextlib.suppress(OSError):  # Windows removes it only as it is released.
                marker.unlink()
