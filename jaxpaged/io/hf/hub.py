"""Files from the Hugging Face hub. Only ``huggingface_hub`` writes to its cache."""

import contextlib
import logging
import warnings
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import Any

from tqdm import TqdmWarning

from jaxpaged import activity
from jaxpaged.errors import CheckpointError

with warnings.catch_warnings():
    # In a notebook the library's bars ask for ipywidgets, and we draw none of them.
    warnings.simplefilter("ignore", TqdmWarning)
    import huggingface_hub
    from huggingface_hub import constants, errors, snapshot_download, try_to_load_from_cache
    from huggingface_hub.utils import tqdm

# A snapshot of no files is how the library is made to cache a listing, so it needs no warning.
logging.getLogger(snapshot_download.__module__).addFilter(
    lambda record: "allow_patterns=[]" not in record.getMessage()
)


class HubRepo:
    """One commit of a model: the cached one, or else the first that the hub answers with.

    The hub is asked only what the cache cannot tell. A file counts as absent only if the hub has
    said so, since a model that loads without one of its files is another model.
    """

    def __init__(self, repo_id: str, revision: str | None = None) -> None:
        self.repo_id, self.revision = repo_id, revision
        self._snapshot: Path | None = None
        self.listing: list[str] | None = None  # Every file of the commit, once that is known.
        self._has_tried_listing = False
        with self._explaining("read the cache"), contextlib.suppress(errors.EntryNotFoundError):
            self._open_snapshot(local_files_only=True)
        self._was_cached = self._snapshot is not None

    def is_cached(self, name: str) -> bool:
        return self._snapshot is not None and (self._snapshot / name).is_file()

    def cached_names(self) -> list[str]:
        if (folder := self._snapshot) is None:
            return []
        return [x.relative_to(folder).as_posix() for x in folder.rglob("*") if x.is_file()]

    def list_files(self) -> list[str]:
        """Returns the name of every file. Unless the list is cached, this needs the hub's API."""
        if self.listing is None:
            advice = f"check the connection and HF_HUB_OFFLINE, or give {self.repo_id}/FILE.gguf"
            with self._explaining("list the files", advice), _timeouts():
                self._open_snapshot(local_files_only=False)
                if self.listing is None:
                    raise OSError("the hub gave no list that could be cached")
        return self.listing

    def try_listing(self) -> None:
        """Has the list of files cached if the hub gives one, which a mirror may not."""
        if not self._has_tried_listing:
            self._has_tried_listing = True
            with contextlib.suppress(CheckpointError):
                self.list_files()

    def fetch(self, name: str) -> Path | None:
        """Returns the file's path in the cache, or None if the model has no such file."""
        return self._snapshot / name if self.has(name, download=True) and self._snapshot else None

    def has(self, name: str, download: bool = False) -> bool:
        """Returns whether the model has the file, and raises if the hub does not say."""
        with self._explaining(f"download {name}"):
            if self.is_cached(name):
                return True
            if self.listing is not None and name not in self.listing:
                return False
            if self.listing is None and self._is_marked_absent(name):
                return False
            try:
                self._request(name, download)
            except errors.EntryNotFoundError as error:
                # A mirror's 404 lacks the hub's error code, so the library takes it for an outage.
                status = _status(error) or _status(error.__cause__)
                if status == 404:
                    self.try_listing()  # The list answers for every absent file, offline too.
                    if name not in (self.listing or ()):
                        return False
                raise self._no_answer(name, status, error.__cause__) from error
        return True

    def cannot_tell(self, name: str) -> bool:
        """Returns whether a model was cached before, and nothing can say if it has this file."""
        if not self._was_cached or self.listing is not None:
            return False
        with contextlib.suppress(CheckpointError):
            self.has(name)
            return False
        return self.listing is None

    def _is_marked_absent(self, name: str) -> bool:
        # Caches that releases before 0.3.0 filled from a mirror have marks of ours instead.
        ours = (
            self._snapshot and self._snapshot.parents[1] / ".jaxpaged_absent" / self._snapshot.name
        )
        mark = try_to_load_from_cache(self.repo_id, name, revision=self.revision)
        return mark is huggingface_hub._CACHED_NO_EXIST or bool(ours and (ours / name).is_file())

    def _open_snapshot(self, local_files_only: bool) -> None:
        """Pins the commit and reads its cached list of files. It downloads none of them."""
        folder = snapshot_download(
            self.repo_id,
            revision=self.revision,
            allow_patterns=[],
            local_files_only=local_files_only,
            tqdm_class=_reporting_to(activity.Task("unshown")),
        )
        self._pin(Path(folder))
        with contextlib.suppress(errors.CachedRepoTreeNotFoundError):
            files = huggingface_hub.get_cached_repo_tree(self.repo_id, revision=self.revision)
            self.listing = [file.path for file in files]

    def _request(self, name: str, download: bool) -> None:
        with _timeouts(), activity.doing(f"downloading {name}", unit="B") as task:
            bar, revision = _reporting_to(task), self.revision
            path: Any = huggingface_hub.hf_hub_download(
                self.repo_id, name, revision=revision, tqdm_class=bar, dry_run=not download
            )
        if download:
            self._pin(Path(path).parents[len(PurePosixPath(name).parts) - 1])

    def _pin(self, snapshot: Path) -> None:
        self._snapshot, self.revision = snapshot, snapshot.name  # It is named after its commit.

    def _no_answer(self, name: str, status: int | None, cause: object) -> CheckpointError:
        if status:
            answer = f"answers with status {status}"
            remedy = "check your access and try again later"
        else:
            answer = f"cannot be reached ({_one_line(cause)})" if cause else "cannot be reached"
            remedy = "check the connection and HF_HUB_OFFLINE"
        problem = f"the cached {self.repo_id} has no {name}"
        if self._snapshot is None:
            problem = f"{self.repo_id} is neither a folder nor in the cache"
            remedy = f"check the spelling, and then {remedy}"
        elif not status and self.listing is None:
            remedy += f"; or to take the cache as it is, give the path {self._snapshot}"
        return CheckpointError(f"{problem}, and the hub {answer}: {remedy}")

    @contextlib.contextmanager
    def _explaining(
        self, task: str, advice: str = "check the connection and the disk space, then try again"
    ) -> Iterator[None]:
        """Turns each of the library's errors into a ``CheckpointError`` of one line."""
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
            cause = _one_line(error.__cause__ or error)
            if status := _status(error):
                cause = f"the hub answers with status {status}: {cause}"
                advice = "check your access and try again later"
            raise CheckpointError(f"cannot {task} of {repo} ({cause}): {advice}") from error


@contextlib.contextmanager
def _timeouts() -> Iterator[None]:
    """Gives the library's own timeout to the requests that it sends with none, as for a list."""

    def limit(request: Any) -> None:
        timeouts = request.extensions["timeout"]
        timeouts |= {step: x or constants.HF_HUB_DOWNLOAD_TIMEOUT for step, x in timeouts.items()}

    hooks = huggingface_hub.get_session().event_hooks["request"]
    hooks.append(limit)
    try:
        yield
    finally:
        hooks.remove(limit)


def _status(error: BaseException | None) -> int | None:
    return error.response.status_code if isinstance(error, errors.HfHubHTTPError) else None


def _one_line(error: object) -> str:
    return " ".join(str(error).split()) or type(error).__name__


def _reporting_to(task: activity.Task) -> type[tqdm]:
    """Returns a class of progress bar that reports to ``task``, and draws nothing."""

    class Reporter(tqdm):
        monitor_interval = 0  # Or each such class would leave a thread behind.

        def __init__(self, *arguments: Any, **options: Any) -> None:
            super().__init__(*arguments, **options | {"disable": True})
            task.total = self.total

        def update(self, n: int = 1) -> None:
            self.n += n
            # A file may have two bars, for the bytes received and for those written.
            task.done = max(task.done, self.n)

    return Reporter
