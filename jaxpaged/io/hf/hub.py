"""Files from the Hugging Face hub, through its cache.

They come one at a time. ``snapshot_download`` would first list the repository through the hub's
API, which a mirror that serves only files does not have.
"""

import contextlib
import warnings
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import Any

from tqdm import TqdmWarning

from jaxpaged import activity
from jaxpaged.errors import CheckpointError

with warnings.catch_warnings():
    # In a notebook its bars ask for ipywidgets, and we draw none of them.
    warnings.simplefilter("ignore", TqdmWarning)
    import huggingface_hub
    from huggingface_hub import constants, errors
    from huggingface_hub.utils import tqdm


class HubRepo:
    """One revision of a model. What the cache knows is never asked of the network."""

    def __init__(self, repo_id: str, revision: str | None = None) -> None:
        self.repo_id, self.revision = repo_id, revision
        self.unreachable = False
        # Every file comes from one commit: the cached one, or else that of the first download.
        cache = Path(constants.HF_HUB_CACHE, "--".join(["models", *repo_id.split("/")]))
        self._snapshot: Path | None = None
        self._unanswered: set[str] = set()
        ref = cache / "refs" / (revision or constants.DEFAULT_REVISION)
        commit = ref.read_text() if ref.is_file() else revision
        if commit and (snapshot := cache / "snapshots" / commit).is_dir():
            self.revision, self._snapshot = commit, snapshot

    def is_cached(self, name: str) -> bool:
        return self._snapshot is not None and (self._snapshot / name).is_file()

    def may_have(self, name: str) -> bool:
        """Whether ``fetch`` gave None only for want of a hub, which has never denied the file."""
        note = self._absence_note(name)
        return name in self._unanswered and not (note and note.exists())

    @property
    def folder(self) -> Path | None:
        """Of the cached files."""
        return self._snapshot

    def cached_names(self) -> list[str]:
        if (folder := self._snapshot) is None:
            return []
        return [x.relative_to(folder).as_posix() for x in folder.rglob("*") if x.is_file()]

    def names(self) -> list[str]:
        """Every file. It takes the hub's API."""
        advice = f"check the connection and HF_HUB_OFFLINE, or give {self.repo_id}/FILE.gguf"
        with self._explaining("list the files", advice):
            info = huggingface_hub.HfApi().model_info(
                self.repo_id, revision=self.revision, timeout=constants.HF_HUB_ETAG_TIMEOUT
            )
        return [file.rfilename for file in info.siblings or ()]

    def known_names(self) -> list[str]:
        """For advice, so the cached files will do where the hub gives no list."""
        if not self.unreachable:
            with contextlib.suppress(CheckpointError):
                return self.names()
        return self.cached_names()

    def fetch(self, name: str) -> Path | None:
        """The file's place in the cache, or None if the model has no such file."""
        advice = "check the connection and the free disk space, then try again"
        with self._explaining(f"download {name}", advice):
            return self._fetch(name)

    def _fetch(self, name: str) -> Path | None:
        repo = self.repo_id
        try:
            cached = huggingface_hub.try_to_load_from_cache(repo, name, revision=self.revision)
            if cached is not None:  # a path, or a note that there is no such file
                return Path(cached) if isinstance(cached, str) else None
            path = self._download(name)
        except errors.LocalEntryNotFoundError as error:
            # A mirror's refusal lacks the hub's error code, so the library takes it for an outage.
            answer = error.__cause__
            status = answer.response.status_code if isinstance(answer, errors.HfHubHTTPError) else 0
            if status == 404:
                self._note_absence(name)
                return None
            self.unreachable = True
            if self._snapshot is not None:
                self._unanswered.add(name)
                return None
            hub = f"answers with status {status}" if status else "cannot be reached"
            raise CheckpointError(
                f"{repo} is neither a folder nor in the cache, and the hub {hub}: "
                "check the spelling, your access, the connection and HF_HUB_OFFLINE"
            ) from error
        except errors.EntryNotFoundError:
            self._note_absence(name)
            return None
        # A snapshot's folder is named after its commit.
        self._snapshot = path.parents[len(PurePosixPath(name).parts) - 1]
        self.revision = self._snapshot.name
        return path

    def _absence_note(self, name: str) -> Path | None:
        """The library keeps none of a mirror's answer. Ours counts only offline, as mirrors lag."""
        if (snapshot := self._snapshot) is None:
            return None
        return snapshot.parents[1] / ".jaxpaged_absent" / snapshot.name / name

    def _note_absence(self, name: str) -> None:
        if note := self._absence_note(name):
            with contextlib.suppress(OSError):  # The cache may be read-only.
                note.parent.mkdir(parents=True, exist_ok=True)
                note.touch()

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
            raise CheckpointError(
                f"{repo} is neither a folder nor a model on the hub: check the spelling, "
                "and if the model is private run `hf auth login` or set HF_TOKEN"
            ) from error
        except errors.RevisionNotFoundError as error:
            raise CheckpointError(
                f"{repo} has no revision {self.revision!r}: "
                "give one of its commits, branches or tags"
            ) from error
        except Exception as error:  # The HTTP library, and so its errors, vary with the version.
            cause = " ".join(str(error).split())
            raise CheckpointError(f"cannot {task} of {repo} ({cause}): {advice}") from error

    def _download(self, name: str) -> Path:
        with activity.doing(f"downloading {name}", unit="B") as task:
            path = huggingface_hub.hf_hub_download(
                self.repo_id,
                name,
                revision=self.revision,
                local_files_only=self.unreachable,  # One wait for a timeout is enough.
                tqdm_class=_reporting_to(task),
            )
        return Path(path)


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
