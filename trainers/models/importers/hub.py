"""Downloads from the Hugging Face hub, for locations of the form `hf-hub:owner/name[@revision]`."""

import re
from http import HTTPStatus
from pathlib import Path

from huggingface_hub import _CACHED_NO_EXIST, constants, hf_hub_download, try_to_load_from_cache
from huggingface_hub.errors import HTTPError, LocalEntryNotFoundError, RemoteEntryNotFoundError

from ...core.errors import InputError
from ...core.paths import HUB_PREFIX

_SINGLE_FILES = "model.safetensors", "pytorch_model.bin"
WEIGHTS_FILES = *_SINGLE_FILES, *(f"{name}.index.json" for name in _SINGLE_FILES)
"""The file names of `save_pretrained`, in order of preference. An index lists shards."""

_MANUAL_DOWNLOAD = "Or download the model and give its path (an encoder's in `model.weights`)."
_ADVICE_BY_STATUS = {
    HTTPStatus.UNAUTHORIZED: "Check the name; a private or gated model needs `hf auth login`.",
    HTTPStatus.FORBIDDEN: "Your token may lack access, or a proxy may block the download.",
    HTTPStatus.NOT_FOUND: "Check the name and the revision.",
}


def pin_hub_revision(location: str) -> str:
    """Return a hub `location` as `hf-hub:owner/name@commit`, and any other location unchanged."""
    if not location.startswith(HUB_PREFIX):
        return location
    return get_pinned_location(location, download_weights(location))


def get_pinned_location(location: str, cached_file: Path) -> str:
    """Pin `location` to the commit of `cached_file`, whose directory is `snapshots/COMMIT`."""
    return f"{location.partition('@')[0]}@{cached_file.parent.name}"


def download_weights(location: str) -> Path:
    """Download the first of `WEIGHTS_FILES` that the repository contains."""
    for name in WEIGHTS_FILES:
        # The formats hold the same weights, so an offline process may use whichever is cached.
        if constants.is_offline_mode() and not isinstance(_look_up_cache(location, name), str):
            continue
        if path := download_optional_file(location, name):
            return path
    searched = "the offline cache" if constants.is_offline_mode() else "the repository"
    raise InputError(f"{location}: {searched} contains none of {', '.join(WEIGHTS_FILES)}")


def download_optional_file(location: str, name: str) -> Path | None:
    """Download the file `name`. Return `None` only if the hub reported that it does not exist."""
    repository, revision = _parse_location(location)
    is_pinned = re.fullmatch(r"[0-9a-f]{40}", revision)
    try:
        if is_pinned and _look_up_cache(location, name) is _CACHED_NO_EXIST:
            return None
        return Path(hf_hub_download(repository, name, revision=revision))
    except RemoteEntryNotFoundError:
        return None
    except (OSError, ValueError, HTTPError) as error:
        is_unreachable = isinstance(error, LocalEntryNotFoundError)
        if is_unreachable and _look_up_cache(location, name) is _CACHED_NO_EXIST:
            return None
        raise InputError(f"{location}: {name} {format_download_error(error)}") from error


def format_download_error(error: BaseException) -> str:
    """Report the HTTP status in the cause chain; the hub client reports a connection error."""
    cause: BaseException | None = error
    while cause:
        if status := getattr(getattr(cause, "response", None), "status_code", None):
            phrase = f" {HTTPStatus(status).phrase}" if status in _ADVICE_BY_STATUS else ""
            advice = f"{_ADVICE_BY_STATUS.get(status, 'Try again later.')} {_MANUAL_DOWNLOAD}"
            return f"cannot be downloaded: the hub returned {status}{phrase}. {advice}"
        cause = cause.__cause__
    return f"cannot be loaded ({str(error).strip().partition('\n')[0]})"


def _look_up_cache(location: str, name: str) -> object:
    repository, revision = _parse_location(location)
    return try_to_load_from_cache(repository, name, revision=revision)


def _parse_location(location: str) -> tuple[str, str]:
    repository, _, revision = location.removeprefix(HUB_PREFIX).partition("@")
    return repository, revision or constants.DEFAULT_REVISION
