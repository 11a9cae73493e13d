"""Locks an output for one command, and writes it without losing data."""

import codecs
import contextlib
import functools
import json
import os
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, BinaryIO, TextIO

ELSEWHERE = "Choose another --output"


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
def line_writer(
    target: Path | TextIO, append: bool, remedy: str
) -> Iterator[Callable[[list[Any]], None]]:
    """Yields a function that writes values as JSON Lines to a file, or to a stream."""
    if not isinstance(target, Path):
        yield functools.partial(_print_lines, target)
        return
    path, unwritten = target, bytearray()

    def write(lines: list[Any]) -> None:
        text = "".join(json.dumps(line, ensure_ascii=False) + "\n" for line in lines)
        # What a failed write left goes first, so that no line follows one that was cut short.
        unwritten.extend(text.encode(errors="backslashreplace"))
        with write_errors(path, remedy):
            while unwritten:
                del unwritten[: file.write(unwritten)]

    # With no buffer, a full disk leaves at worst a short last line, and closing writes nothing.
    with path.open("ab" if append else "wb", buffering=0) as file:
        yield write


def _print_lines(stream: TextIO, lines: list[Any]) -> None:
    # In any other encoding, JSON's own escapes are the only ones that a reader would undo.
    escaped = codecs.lookup(stream.encoding or "utf-8").name != "utf-8"
    for line in lines:
        print(json.dumps(line, ensure_ascii=escaped), file=stream, flush=True)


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


def written_lines(path: Path, line_start: bytes) -> Iterator[tuple[int, tuple[int, int], Any]]:
    """Yields each line's number, its first and end bytes, and its value, or None if it is no JSON.

    It skips blank lines, and a last one that begins as ``line_start`` and was cut short.
    """
    end = 0
    with path.open("rb") as file:
        for number, text in enumerate(file, start=1):
            start, end = end, end + len(text)
            try:
                line = json.loads(text)
            except (ValueError, RecursionError):
                line, is_ours = None, line_start.startswith(text[: len(line_start)])
                if not text.strip() or (is_ours and not text.endswith(b"\n")):
                    continue
            yield number, (start, end), line


def keep_lines(path: Path, starts: Iterable[int], remedy: str) -> None:
    """Replaces a file by its lines that start at these bytes, in that order."""
    with replacing(path, remedy) as copy, path.open("rb") as source:
        for start in starts:
            source.seek(start)
            copy.write(source.readline().rstrip(b"\n") + b"\n")


@contextlib.contextmanager
def write_errors(path: Path, remedy: str) -> Iterator[None]:
    """Adds the path and a remedy to the message of a failed write."""
    try:
        yield
    except BrokenPipeError:
        raise
    except OSError as error:
        raise OSError(f"cannot write {path}: {error.strerror}. {remedy}") from None
