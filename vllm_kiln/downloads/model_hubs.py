"""Fetch from Hugging Face and ModelScope. Each function runs in a child process, whose variables the clients read."""

import errno
import glob
import hashlib
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from vllm_kiln._util.cache import Cache
from vllm_kiln.downloads import model_files
from vllm_kiln.errors import KilnError, UnavailableError, UsageError
from vllm_kiln.site.site import Site

_LISTING_SECONDS = 15
_SHA1_LENGTH = 40
_SHA256_LENGTH = 64
_LARGEST_GIT_FILE = 50_000_000
_FORMS = "A model is `org/name[@revision]`, `modelscope://org/name[@revision]` or a folder."


class HubUnreachableError(UnavailableError):
    """The hub gave no verdict on the model, so a cached copy may be used."""


def from_hugging_face(
    site: Site, repository: str, revision: str, damaged: Path | None, weights: bool = True
) -> tuple[Path, str]:
    """Return the model's folder and its commit. Some file in the folder `damaged` is known to have changed."""
    from huggingface_hub import HfApi, hf_hub_url
    from huggingface_hub.utils.tqdm import tqdm

    class Bar(tqdm):
        def __init__(self, *arguments: Any, **options: Any) -> None:
            super().__init__(*arguments, **{**options, "disable": False, "name": None})  # type: ignore[no-untyped-call]

        def display(self, *_: Any, **__: Any) -> None:
            site.progress.moved(self.n, self.n / (self.total or self.n or 1), f"of {name}")

    api = HfApi()
    try:
        info = api.model_info(repository, revision=revision or None, timeout=_LISTING_SECONDS)
        names = _files_to_serve(repository, (file.rfilename for file in info.siblings or ()), weights)
        offers = {
            name: api.get_hf_file_metadata(url=hf_hub_url(repository, name, revision=info.sha))
            for name in names
        }
        if not weights:
            model_files.refuse_large(
                repository, {name: offered.size or 0 for name, offered in offers.items()}
            )
        for name, offered in offers.items():
            download = partial(api.hf_hub_download, repository, name, revision=info.sha, tqdm_class=Bar)
            path = Path(download())
            # The client trusts whatever is in its cache.
            matches = _has_hash(path, offered.etag or "", site.cache)
            if matches is None:
                matches = offered.size in (None, path.stat().st_size) and damaged not in path.parents
            if not matches:
                download(force_download=True)
    except KilnError:
        raise
    except Exception as error:  # Its HTTP library, and so its transport errors, differ between releases.
        raise _explain_hugging_face(error, repository, revision) from None
    return path.parents[name.count("/")], str(info.sha)


def sizes_on_hugging_face(site: Site, repository: str, revision: str) -> dict[str, int | None]:
    from huggingface_hub import HfApi

    try:
        info = HfApi().model_info(
            repository, revision=revision or None, timeout=_LISTING_SECONDS, files_metadata=True
        )
    except Exception as error:
        raise _explain_hugging_face(error, repository, revision) from None
    return {file.rfilename: file.size for file in info.siblings or ()}


def _has_hash(path: Path, etag: str, cache: Cache) -> bool | None:
    """The hub knows a large file by its SHA-256, and a small one as git does. A mirror's tag may say nothing."""
    if len(etag) == _SHA256_LENGTH:
        return model_files.remembered_sha256(path, cache) == etag
    if len(etag) != _SHA1_LENGTH or path.stat().st_size > _LARGEST_GIT_FILE:
        return None
    content = path.read_bytes()
    return hashlib.sha1(b"blob %d\0%s" % (len(content), content), usedforsecurity=False).hexdigest() == etag


def in_hugging_face_cache(site: Site, repository: str, revision: str) -> Path | None:
    """Find a copy that any program has left in the hub client's cache. Its folder is named for its commit."""
    from huggingface_hub import try_to_load_from_cache

    config = try_to_load_from_cache(repository, "config.json", revision=revision or None)
    return Path(config).parent if isinstance(config, str) else None


def from_modelscope(site: Site, repository: str, revision: str, weights: bool = True) -> Path:
    """Return the model's folder. The client checks cached files against their hashes by itself."""
    sizes = sizes_on_modelscope(site, repository, revision)
    names = _files_to_serve(repository, sizes, weights)
    if not weights:
        model_files.refuse_large(repository, {name: sizes[name] or 0 for name in names})
    site.progress.activity(f"{len(names)} files")
    patterns = [glob.escape(name) for name in names]
    with _modelscope(repository, revision) as api:
        return Path(
            api.download_repo(repository, "model", revision=revision or None, allow_patterns=patterns)
        )


def sizes_on_modelscope(site: Site, repository: str, revision: str) -> dict[str, int | None]:
    with _modelscope(repository, revision) as api:
        listing = api.list_repo_files(repository, "model", revision=revision or None)
        return {file.path: file.size for file in listing if not file.is_dir}


@contextmanager
def _modelscope(repository: str, revision: str) -> Iterator[Any]:
    """The hub's client. Its errors become ours."""
    try:
        from modelscope_hub import HubApi, HubConfig, errors
    except ImportError:
        raise UnavailableError(
            "modelscope:// models need ModelScope's client, which is not installed.",
            f"Install it with `{sys.executable} -m pip install modelscope-hub`, or give --model a folder.",
        ) from None
    try:
        try:
            yield HubApi(HubConfig())
        except errors.FileDownloadError as error:  # It only gathers the files' own errors.
            raise next(iter(error.failed_files.values()), error) from None
    except (errors.NotExistError, errors.InvalidParameter):
        model = f"{repository}@{revision}" if revision else repository
        raise UsageError(
            f"ModelScope has no model {model}.", f"{_FORMS} A private one needs a token."
        ) from None
    except (errors.AuthenticationError, errors.PermissionDeniedError):
        remedy = "Ask for access on its page, and set MODELSCOPE_API_TOKEN."
        raise UnavailableError(f"ModelScope refused the model {repository}.", remedy) from None
    except Exception as error:
        raise _unreachable(error, "ModelScope", repository, "MODELSCOPE_ENDPOINT") from None


def _files_to_serve(repository: str, listing: Iterable[str], weights: bool) -> list[str]:
    names = model_files.needed(listing) if weights else model_files.small_files(listing)
    absent = list(model_files.absent_parts(names, weights=weights))
    if absent:
        raise UsageError(
            f"The model {repository} cannot be tested: {'; '.join(absent)}.",
            "Choose a model in the transformers format.",
        )
    return names


def _explain_hugging_face(error: Exception, repository: str, revision: str) -> KilnError:
    from huggingface_hub import errors

    status = getattr(getattr(error, "response", None), "status_code", None)
    if isinstance(error, errors.HFValidationError):
        return UsageError(f"{repository!r} is not a model's name.", _FORMS)
    if isinstance(error, errors.GatedRepoError):
        return UnavailableError(
            f"The model {repository} is gated.",
            "Accept its terms on its Hugging Face page, then set HF_TOKEN or run `hf auth login`.",
        )
    if isinstance(error, errors.RevisionNotFoundError):
        return UsageError(
            f"The model {repository} has no revision {revision!r}.", "Give a commit, tag or branch."
        )
    if isinstance(error, errors.RepositoryNotFoundError) or status == 404:
        return UsageError(
            f"There is no folder {repository}, and Hugging Face has no such model.",
            f"{_FORMS} A private one needs HF_TOKEN.",
        )
    if status in (401, 403):
        return UnavailableError(
            f"Hugging Face refused the model {repository} (HTTP {status}).",
            "Check the name, HF_TOKEN, and that your mirror or proxy allows this model.",
        )
    return _unreachable(error, "Hugging Face", repository, "HF_ENDPOINT")


def _unreachable(error: Exception, hub: str, repository: str, mirror_variable: str) -> KilnError:
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EACCES, errno.EROFS):
        remedy = "Free some space, or move the cache with HF_HOME or MODELSCOPE_CACHE."
        return UnavailableError(f"The model {repository} cannot be stored: {error}", remedy)
    reason = (str(error).strip() or type(error).__name__).splitlines()[0]
    return HubUnreachableError(
        f"The model {repository} could not be fetched from {hub}: {reason}",
        f"Check the network, name a mirror in {mirror_variable}, or give --model a folder.",
    )
