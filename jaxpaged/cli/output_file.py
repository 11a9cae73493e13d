"""Checks what ``--output`` names, locks it for one command, and writes it without losing data."""

import codecs
import contextlib
import json
import os
import re
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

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
ELSEWHERE = "Choose another --output"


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


@contextlib.contextmanager
def locked(path: Path, must_be_empty: bool, remedy: str) -> Iterator[None]:
    """Locks an output. ``remedy`` says what to do if it must be empty and is not."""
    from filelock import FileLock, Timeout  # Slow to import.

    # The lock is a file beside the output, so that it holds while the output is being replaced.
    marker = path.resolve().with_name(f".{path.resolve().name}.lock")
    with write_errors(marker, ELSEWHERE):
        try:
            held = FileLock(marker).acquire(timeout=0)
        except Timeout:
            raise ValueError(
                f"another command is writing {path}: wait for it, or choose another --output"
            ) from None
    with held:
        try:
            if must_be_empty and path.exists() and path.stat().st_size:
                raise ValueError(f"--output {path} is not empty: {remedy}, or choose another name")
            yield
        finally:
            with contextlib.suppress(OSError):  # Windows removes it only as it is released.
                marker.unlink()


@contextlib.contextmanager
def line_writer(path: Path | None, append: bool) -> Iterator[Callable[[list[Any]], None]]:
    """Yields a function that writes values as JSON Lines to a file or, with no path, to stdout."""
    if path is None:
        yield _print_lines
        return
    unwritten = bytearray()

    def write(lines: list[Any]) -> None:
        text = "".join(json.dumps(line, ensure_ascii=False) + "\n" for line in lines)
        # What a failed write left goes first, so that no line follows one that was cut short.
        unwritten.extend(text.encode(errors="backslashreplace"))
        with write_errors(path, RESUME):
            while unwritten:
                del unwritten[: file.write(unwritten)]

    # With no buffer, a full disk leaves at worst a short last line, and closing writes nothing.
    with path.open("ab" if append else "wb", buffering=0) as file:
        yield write


def _print_lines(lines: list[Any]) -> None:
    # In any other encoding, JSON's own escapes are the only ones that a reader would undo.
    escaped = codecs.lookup(sys.stdout.encoding or "utf-8").name != "utf-8"
    for line in lines:
        print(json.dumps(line, ensure_ascii=escaped), flush=True)


@contextlib.contextmanager
def replacing(path: Path, remedy: str) -> Iterator[BinaryIO]:
    """Yields a new file, which takes the place of ``path`` in one step once it is whole."""
    real = path.resolve()
    with write_errors(path, remedy), tempfile.TemporaryDirectory("", ".", real.parent) as folder:
        with (copy := Path(folder, real.name)).open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        if real.exists():
            shutil.copymode(real, copy)
        copy.replace(real)


@contextlib.contextmanager
def write_errors(path: Path, remedy: str) -> Iterator[None]:
    """Adds the path and a remedy to the message of a failed write."""
    try:
        yield
    except BrokenPipeError:
        raise
    except OSError as error:
        raise OSError(f"cannot write {path}: {error.strerror}. {remedy}") from None
