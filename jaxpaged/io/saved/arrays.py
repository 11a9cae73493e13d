"""A flat dict of arrays in an Orbax folder, at any path, with no help from other hosts."""

import contextlib
import logging
import re
import sys
import tempfile
import threading
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxpaged.warning import warn

# Orbax takes brackets, * and ? for a pattern, and TensorStore a backslash for a separator.
_PLAIN_NAME = re.compile(r"[\w .,=+@~-]+(?<!\.__lock)")
_INDEX, _HOST_STORES = "manifest.ocdbt", "ocdbt.process_*"
_ONE_SAVE = threading.Lock()  # Orbax numbers a process's saves with one global counter.
_STRAGGLER_SECONDS = 1


def write_arrays(folder: Path, arrays: Mapping[str, Any]) -> None:
    with _ONE_SAVE, _plain_path(folder.parent) as parent, _checkpointer() as checkpointer:
        report = sys.unraisablehook

        def report_others(unraisable: Any) -> None:
            # Once one of Orbax's writes has failed, each of the others raises this.
            if str(unraisable.exc_value) != "Event loop is closed":
                report(unraisable)

        sys.unraisablehook = report_others
        try:
            checkpointer.save(parent / folder.name, dict(arrays))
        except Exception:
            time.sleep(_STRAGGLER_SECONDS)  # Orbax gives no way to wait for the other writes.
            raise
        finally:
            sys.unraisablehook = report
    if not (folder / _INDEX).is_file():  # Orbax only logs that.
        raise ValueError("Orbax wrote no index of the arrays")


def list_arrays(folder: Path) -> dict[str, Any]:
    """Returns each array's ``shape`` and ``dtype``, by name."""
    with _readable(folder) as path, _checkpointer() as checkpointer:
        return dict(checkpointer.metadata(path).item_metadata.tree)


def read_arrays(folder: Path, names: list[str]) -> dict[str, np.ndarray]:
    import orbax.checkpoint as ocp

    on_host = {name: ocp.RestoreArgs(restore_type=np.ndarray) for name in names}
    with _readable(folder) as path, _checkpointer() as checkpointer:
        return checkpointer.restore(path, restore_args=on_host)


@contextlib.contextmanager
def _checkpointer() -> Iterator[Any]:
    import orbax.checkpoint as ocp  # Slow to import.

    def is_not_a_traceback(record: logging.LogRecord) -> bool:
        return not record.exc_info  # Each of its threads logs the error that it then raises.

    host, logger = jax.process_index(), logging.getLogger("absl")
    alone = ocp.options.MultiprocessingOptions(primary_host=host, active_processes={host})
    handler = ocp.PyTreeCheckpointHandler(multiprocessing_options=alone)
    logger.addFilter(is_not_a_traceback)
    try:
        with ocp.Checkpointer(handler, multiprocessing_options=alone) as checkpointer:
            yield checkpointer
    finally:
        logger.removeFilter(is_not_a_traceback)


def _readable(folder: Path) -> contextlib.AbstractContextManager[Path]:
    """Gives a path that Orbax can read. Version 1 saves at odd paths may lack their index."""
    if (folder / _INDEX).is_file():
        return _plain_path(folder)
    store = next(folder.glob(_HOST_STORES), None) or _stray_store(folder)
    return _links({x.name: x for x in (*folder.iterdir(), *store.iterdir())})


def _stray_store(folder: Path) -> Path:
    """Finds the arrays of a version 1 save that has a backslash in its path, outside it."""
    stray = Path(str(folder).replace("\\", "/") + ".orbax-checkpoint-tmp")
    if not (store := next(stray.glob(_HOST_STORES), None)):
        raise ValueError("its arrays are missing")
    warn(f"the arrays of {folder.parents[1]} lie in {stray}, with no checksum: save it again")
    return store


@contextlib.contextmanager
def _plain_path(folder: Path) -> Iterator[Path]:
    if _is_plain(folder):
        yield folder
    else:
        with _links({"save": folder}) as links:
            yield links / "save"


@contextlib.contextmanager
def _links(targets: Mapping[str, Path]) -> Iterator[Path]:
    """Yields a temporary folder of symbolic links."""
    with tempfile.TemporaryDirectory(prefix="jaxpaged-") as name:
        if not _is_plain(folder := Path(name)):
            raise OSError(f"Orbax can use neither this path nor {name}: set TMPDIR to a plain one")
        for link, target in targets.items():
            (folder / link).symlink_to(target)
        yield folder


def _is_plain(path: Path) -> bool:
    return all(map(_PLAIN_NAME.fullmatch, path.parts[1:]))
