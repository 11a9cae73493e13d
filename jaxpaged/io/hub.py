"""Files from the Hugging Face hub, through its cache."""

from pathlib import Path

import huggingface_hub
from huggingface_hub import errors

from jaxpaged.errors import CheckpointError


class HubRepo:
    """One revision of a model. What the cache knows is never asked of the network."""

    def __init__(self, repo_id: str) -> None:
        self.repo_id = repo_id
        self.revision: str | None = None
        self.unreachable = False
        # A snapshot's folder is named after its commit. Every other file comes from the same one.
        if config := self.fetch("config.json"):
            self.revision = config.parent.name

    def is_cached(self, name: str) -> bool:
        found = huggingface_hub.try_to_load_from_cache(self.repo_id, name, revision=self.revision)
        return isinstance(found, str)

    def fetch(self, name: str) -> Path | None:
        """The file's place in the cache, or None if the model has no such file."""
        repo = self.repo_id
        try:
            cached = huggingface_hub.try_to_load_from_cache(repo, name, revision=self.revision)
            if cached is not None:  # a path, or a note that there is no such file
                return Path(cached) if isinstance(cached, str) else None
            if self.unreachable:  # One wait for a timeout is enough.
                return None
            return Path(huggingface_hub.hf_hub_download(repo, name, revision=self.revision))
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
        except errors.LocalEntryNotFoundError as error:
            # A mirror's refusal lacks the hub's error code, so the library takes it for an outage.
            answer = error.__cause__
            status = answer.response.status_code if isinstance(answer, errors.HfHubHTTPError) else 0
            if status == 404:
                return None
            # Offline, a cached model is whatever the cache holds of it.
            self.unreachable = True
            if self.revision is not None:
                return None
            hub = f"answers with status {status}" if status else "cannot be reached"
            raise CheckpointError(
                f"{repo} is neither a folder nor in the cache, and the hub {hub}: "
                "check the spelling, your access, the connection and HF_HUB_OFFLINE"
            ) from error
        except errors.EntryNotFoundError:
            return None
        except Exception as error:  # The HTTP library, and so its errors, vary with the version.
            cause = " ".join(str(error).split())
            raise CheckpointError(
                f"cannot download {name} of {repo} ({cause}): "
                "check the connection and the free disk space, then try again"
            ) from error
