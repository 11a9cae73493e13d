"""Files from the Hugging Face hub, through its cache.

They come one at a time. ``snapshot_download`` would first list the repository through the hub's
API, which a mirror that serves only files does not have.
"""

import contextlib
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path, PurePosixPath
from typing import Any

from tqdm import TqdmWarning

from jaxpaged import activity
from jaxpaged.errors import CheckpointError
from jaxpaged.io.hf.hub_notes import HubNotes

with warnings.catch_warnings():
    # In a notebook its bars ask for ipywidgets, and we draw none of them.
    warnings.simplefilter("ignore", TqdmWarning)
    import huggingface_hub
    from huggingface_hub import constants, errors
    from huggingface_hub.utils import tqdm


class _Unanswered(CheckpointError):
    """The hub did not say whether it has a file."""


class HubRepo:
    """One revision of a model. What the cache knows is never asked of the network.

    A file is absent only if the hub has said so. Where it gives no answer and has given none
    before, that is an error, since a model that loads without one of its files is another model.
    """

    def __init__(self, repo_id: str, revision: str | None = None) -> None:
        self.repo_id, self.revision = repo_id, revision
        self._has_failed = False
        self._notes = HubNotes()
        # Every file comes from one commit: the cached one, or else that of the first download.
        cache = Path(constants.HF_HUB_CACHE, "--".join(["models", *repo_id.split("/")]))
        self._snapshot: Path | None = None
        ref = cache / "refs" / (revision or constants.DEFAULT_REVISION)
        commit = ref.read_text() if ref.is_file() else revision
        if commit and (snapshot := cache / "snapshots" / commit).is_dir():
            self._settle(snapshot)
        self._was_cached = self._snapshot is not None

    def is_cached(self, name: str) -> bool:
        return self._snapshot is not None and (self._snapshot / name).is_file()

    def cached_names(self) -> list[str]:
        if (folder := self._snapshot) is None:
            return []
        return [x.relative_to(folder).as_posix() for x in folder.rglob("*") if x.is_file()]

    def names(self) -> list[str]:
        """Every file. The first time, it takes the hub's API."""
        if (listed := self._listed()) is not None:
            return listed
        advice = f"check the connection and HF_HUB_OFFLINE, or give {self.repo_id}/FILE.gguf"
        with self._explaining("list the files", advice):
            info = huggingface_hub.HfApi().model_info(
                self.repo_id, revision=self.revision, timeout=constants.HF_HUB_ETAG_TIMEOUT
            )
        if names := [file.rfilename for file in info.siblings or ()]:
            self._notes.note_names(names)
        return names

    def known_names(self) -> list[str]:
        """For advice alone, since the cached files stand in where the hub gives no list."""
        if self._has_failed:  # Advice from a guess would hide that failure.
            return self._listed() or []
        with contextlib.suppress(CheckpointError):
            return self.names()
        return self.cached_names()

    def fetch(self, name: str, dispensable: bool = False) -> Path | None:
        """The file's place in the cache, or None if the model has no such file.

        A model that was cached before does without a ``dispensable`` one if the hub gives no
        answer. That is not noted, so the next load asks again.
        """
        may_lack = dispensable and self._was_cached
        if may_lack and self._has_failed and not self.is_cached(name):  # One long wait is enough.
            return None
        try:
            is_there = self._ask(name, self._download)
        except _Unanswered:
            if not may_lack:
                raise
            return None
        return self._snapshot / name if is_there and self._snapshot else None

    def has(self, name: str) -> bool:
        """Whether the model has the file, which is not downloaded."""
        return self._ask(name, self._look_up)

    def _ask(self, name: str, request: Callable[[str], None]) -> bool:
        """Whether there is such a file. It makes the request only if the cache cannot tell."""
        advice = "check the connection and the free disk space, then try again"
        with self._explaining(f"download {name}", advice):
            if self.is_cached(name):
                return True
            if self._is_denied(name):
                return False
            try:
                request(name)
            except errors.EntryNotFoundError as error:
                # A mirror's 404 lacks the hub's error code, so the library takes it for an outage.
                is_outage = isinstance(error, errors.LocalEntryNotFoundError)
                if is_outage and _status(error.__cause__) != 404:
                    self._has_failed = True
                    if not self._notes.is_absent(name):
                        raise self._unanswered(name, error.__cause__) from error
                self._notes.note_absence(name)
                return False
        return True

    def _is_denied(self, name: str) -> bool:
        if (names := self._listed()) is not None:
            return name not in names
        # Mirrors lag, so a 404 of theirs is put to them again, though not after one long wait.
        if self._has_failed and self._notes.is_absent(name):
            return True
        note = huggingface_hub.try_to_load_from_cache(self.repo_id, name, revision=self.revision)
        return note is not None and not isinstance(note, str)

    def _listed(self) -> list[str] | None:
        """Every file, if we or `hf download` have listed this commit before."""
        if self._notes.names is None and self._snapshot:
            with contextlib.suppress(errors.CachedRepoTreeNotFoundError):
                files = huggingface_hub.get_cached_repo_tree(self.repo_id, revision=self.revision)
                self._notes.names = [file.path for file in files]
        return self._notes.names

    def _settle(self, snapshot: Path) -> None:
        self._snapshot, self.revision = snapshot, snapshot.name  # It is named after its commit.
        self._notes.settle(snapshot)

    def _unanswered(self, name: str, cause: BaseException | None) -> CheckpointError:
        remedy = "check your access and try again later"
        if status := _status(cause):
            answer = f"answers with status {status}"
        else:
            answer = f"cannot be reached ({_one_line(cause)})" if cause else "cannot be reached"
            remedy = "check the connection and HF_HUB_OFFLINE"
        if self._snapshot is None:
            return CheckpointError(
                f"{self.repo_id} is neither a folder nor in the cache, and the hub {answer}: "
                f"check the spelling, and then {remedy}"
            )
        if not status and self._listed() is None:
            remedy += (
                ", since one load online settles whether the model has that file; "
                f"or to take the cache as it is, give the path {self._snapshot}"
            )
        return _Unanswered(
            f"the cached {self.repo_id} has no {name}, and the hub {answer}: {remedy}"
        )

    @contextlib.contextmanager
    def _explaining(self, task: str, advice: str) -> Iterator[None]:
        repo = self.repo_id
        try:
            yield
        except CheckpointError:
            raise
        except errors.GatedRepoError as error:
            raise CheckpointError(
                f"{repo} is gated: accept its terms at https://huggingface.co/{repo}, "
                "then run `hf auth login` or set HF_TOKEN"
            ) from error
        except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
            answer = f", which answers with status {status}" if (status := _status(error)) else ""
            raise CheckpointError(
                f"{repo} is neither a folder nor a model on the hub{answer}: check the spelling, "
                "and if the model is private run `hf auth login` or set HF_TOKEN"
            ) from error
        except errors.RevisionNotFoundError as error:
            raise CheckpointError(
                f"{repo} has no revision {self.revision!r}: "
                "give one of its commits, branches or tags"
            ) from error
        except Exception as error:  # The HTTP library, and so its errors, vary with the version.
            cause = _one_line(error)
            if status := _status(error):
                cause = f"the hub answers with status {status}: {cause}"
                advice = "check your access and try again later"
            raise CheckpointError(f"cannot {task} of {repo} ({cause}): {advice}") from error

    def _download(self, name: str) -> None:
        with activity.doing(f"downloading {name}", unit="B") as task:
            path = huggingface_hub.hf_hub_download(
                self.repo_id, name, revision=self.revision, tqdm_class=_reporting_to(task)
            )
        self._settle(Path(path).parents[len(PurePosixPath(name).parts) - 1])

    def _look_up(self, name: str) -> None:
        huggingface_hub.hf_hub_download(self.repo_id, name, revision=self.revision, dry_run=True)


def _status(error: BaseException | None) -> int | None:
    return error.response.status_code if isinstance(error, errors.HfHubHTTPError) else None


def _one_line(error: BaseException) -> str:
    return " ".join(str(error).split()) or type(error).__name__


def _reporting_to(task: activity.Task) -> type[tqdm]:
    """Stands in for the library's bars, and draws nothing."""

    class Reporter(tqdm):
        def __init__(self, *, total: int | None = None, initial: int = 0, **_: Any) -> None:
            super().__init__(total=total, initial=initial, disable=True)
            task.total = total

        def update(self, n: int = 1) -> None:
            self.n += n
            # A file may have two bars, for the bytes received and for those written.
            task.done = max(task.done, self.n)

    return Reporter
