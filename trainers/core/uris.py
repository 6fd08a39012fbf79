"""The mapping between URIs and paths in this node's cache. No function here reads remote storage.

`s3://bucket/key` maps to `CACHE/AREA/s3@bucket/key`. The credentials and the query of a URI are
removed when it is parsed, and exist only in `CONNECTIONS`.
"""

import os
import posixpath
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple
from urllib.parse import parse_qs, quote, unquote

from .errors import InputError

CacheArea = Literal["inputs", "outputs", "trials"]
"""Readers, commands and Ray workers have separate copies, so that a download by one cannot replace
a file that another has not uploaded yet."""

_SCHEME = r"s3|gs|gcs|abfss?|hdfs|viewfs|hf|file|fsspec\+[\w.-]+"
# A pasted secret can contain `/` or `@`. Only S3 has no `host:port/` to be confused with.
_CREDENTIALS = r"(?:(?<=s3://)[^/@:?\s]*:|[^/@:?\s]*:(?!\d+/))[^@\s]*@(?:[^/@\s]*@)*"
_URI = re.compile(rf"({_SCHEME})://({_CREDENTIALS})?([^/?]*)([^?]*)\??(.*)", re.I | re.S)


@dataclass
class Connection:
    """The options for all URIs of one bucket."""

    credentials: str = field(default="", repr=False)
    query: str = field(default="", repr=False)
    is_reachable: bool | None = None
    """Whether the first request succeeded, which distinguishes an outage from a wrong endpoint."""
    outage_start: float | None = None


CONNECTIONS: dict[str, Connection] = {}
"""Keyed by `RemotePath.bucket`."""


class RemotePath(NamedTuple):
    bucket: str
    """The scheme and the authority, as in `s3://bucket`."""
    key: str

    def __str__(self) -> str:
        return f"{self.bucket}/{self.key}".replace("%", "%25").replace("?", "%3F")

    def get_cache_path(self, area: CacheArea) -> Path:
        return get_cache_root() / area / self.bucket.replace("://", "@") / self.key


class PortablePath:
    """Unpickles as the equivalent `Path` on a Ray worker. The pickle contains `CONNECTIONS`."""

    def __init__(self, path: Path) -> None:
        self._location = format_location(path)

    def __reduce__(self) -> tuple[Any, ...]:
        return _resolve_on_worker, (self._location, CONNECTIONS)


def _resolve_on_worker(location: str, connections: dict[str, Connection]) -> Path:
    CONNECTIONS.update(connections)
    return resolve_location(location, "trials")


def get_cache_root() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "squall")
    return Path(os.environ.get("SQUALL_CACHE_DIR") or default).expanduser().resolve()


def parse_uri(text: str) -> RemotePath | None:
    """Parse `text` if it is a supported URI, and move its options to `CONNECTIONS`."""
    if not (match := _URI.fullmatch(text)):
        return None
    scheme, credentials, authority, path, query = match.groups("")
    bucket = f"{scheme.lower()}://{authority}"
    connection = CONNECTIONS.setdefault(bucket, Connection())
    endpoints = [parse_qs(q).get("endpoint_override") for q in (connection.query, query)]
    if all(endpoints) and endpoints[0] != endpoints[1] and connection.is_reachable is not False:
        raise InputError(f"{bucket}: one process cannot use two values of `endpoint_override`")
    if credentials:
        connection.credentials = ":".join(
            quote(unquote(component), safe="") for component in credentials[:-1].split(":", 1)
        )
    connection.query = query or connection.query
    return RemotePath(bucket, posixpath.normpath("/" + unquote(path).lstrip("/"))[1:])


def strip_uri_options(text: str) -> str:
    """Return `text` without credentials and query if it is a supported URI, else unchanged."""
    return str(parse_uri(text) or text)


def resolve_location(location: str | Path, area: CacheArea = "inputs") -> Path:
    """Return the absolute path of a local `location`, or the path of a URI in the cache `area`."""
    if remote := parse_uri(str(location)):
        return remote.get_cache_path(area)
    # `Path` collapses the two slashes of a URL into one.
    if match := re.match(r"([A-Za-z][\w+.-]+):/", str(location)):
        raise InputError(
            f"'{match[1]}:' starts a URL that is not supported; give a local path, or a string "
            "that starts with s3://, gs://, abfs://, hdfs://, file:// or fsspec+PROTOCOL://"
        )
    return Path(location).expanduser().resolve()


def get_remote_path(path: str | Path) -> RemotePath | None:
    """Return the remote path of which `path` is the copy, or `None` if `path` is only local."""
    match = "@" in str(path) and _compile_cache_pattern().match(Path(path).as_posix())
    if not match:
        return None
    authority, _, key = match.string[match.end() :].partition("/")
    return RemotePath(f"{match[1]}://{authority}", key)


def format_location(path: str | Path) -> str:
    """Return a string that `resolve_location` accepts on any node: the URI, or else `path`."""
    return str(get_remote_path(path) or path)


def relocate_path(path: Path, area: CacheArea) -> Path:
    """Return the copy of `path` in the cache `area`, or `path` if it is only local."""
    return remote.get_cache_path(area) if (remote := get_remote_path(path)) else path


def sanitize_message(message: str) -> str:
    """Replace the cache paths in `message` by URIs, and remove the options of its URIs."""
    message = _compile_cache_pattern().sub(r"\1://", message)
    message = re.sub(rf"(?<=://){_CREDENTIALS}", "", message, flags=re.I)
    return re.sub(r"(://[^\s?]*)\?[^\s'\"]+", r"\1", message)


def _compile_cache_pattern() -> re.Pattern[str]:
    return re.compile(rf"{re.escape(get_cache_root().as_posix())}/\w+/({_SCHEME})@")
