"""Downloading files from the Hugging Face Hub, given as `hf://[datasets/]owner/repo[@revision]/file`."""

from __future__ import annotations

import functools
import importlib.util
import logging
import posixpath
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from onnxchain.errors import InputError, OnnxchainError, import_extra, one_line
from onnxchain.loaders.graph.io import data_locations

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Address:
    kind: str
    repo: str
    revision: str | None
    file: str


def is_address(location: object) -> bool:
    """Return whether a location is an `hf://` address."""
    return isinstance(location, str) and location.startswith("hf://")


def is_repo(location: object) -> bool:
    """Return whether a location is the address of a whole repository."""
    return is_address(location) and re.fullmatch(r"hf://[^/]+/[^/]+/?", str(location)) is not None


@functools.cache
def repo_files(address: str) -> list[str]:
    """Return the names of a repository's files or, without a connection, of those that were downloaded."""
    parts, hub = _parse(address), import_extra("huggingface_hub", "hub")
    with _explained(parts, address):
        try:
            return list(hub.list_repo_files(parts.repo, revision=parts.revision))
        except Exception as error:
            config = hub.try_to_load_from_cache(parts.repo, "config.json", revision=parts.revision)
            if hasattr(error, "response") or not isinstance(config, str):
                raise
            return [path.relative_to(Path(config).parent).as_posix() for path in Path(config).parent.rglob("*")]


def fetch_files(address: str, names: Sequence[str]) -> Path:
    """Download some files of a repository, all from one commit, and return their folder."""
    parts = _parse(address)
    folder = _fetch(replace(parts, file=names[0]), address).parents[names[0].count("/")]
    for name in names[1:]:
        _fetch(replace(parts, revision=folder.name, file=name), address)
    return folder


def validate_address(address: str) -> None:
    """Raise `InputError` for a malformed address. Without huggingface_hub, only a download fails."""
    if importlib.util.find_spec("huggingface_hub"):
        _parse(address)


def downloaded_copy(address: str) -> str | None:
    """Return the path of the copy that was last downloaded, without asking the Hub."""
    if importlib.util.find_spec("huggingface_hub") is None or is_repo(address):
        return None
    parts, hub = _parse(address), import_extra("huggingface_hub", "hub")
    found = hub.try_to_load_from_cache(parts.repo, parts.file, revision=parts.revision, repo_type=parts.kind)
    return found if isinstance(found, str) else None


def address_in_same_repo(downloaded: Path, file: str) -> str | None:
    """Return the address of a file in the repository and commit from which another was downloaded, if it was."""
    found = re.search(r"/models--([^/]+)/snapshots/(\w+)/", downloaded.as_posix())
    return f"hf://{found[1].replace('--', '/')}@{found[2]}/{file}" if found else None


def fetch_model(address: str, with_data: bool) -> Path:
    """Download a model into the Hub's local cache and return its path. `with_data` fetches its external data too."""
    parts = _parse(address)
    path = _fetch(parts, address)
    # The snapshot folder is named after its commit. Fetching data from that commit ensures that it matches the model.
    commit = path.parents[parts.file.count("/")].name
    for location in sorted(data_locations(path)) if with_data else ():
        if not location.startswith(("/", "../")):  # read_model rejects such locations, and says why
            file = posixpath.join(posixpath.dirname(parts.file), location)
            _fetch(replace(parts, revision=commit, file=file), f"{location}, the external data of {address}")
    return path


def _parse(address: str) -> _Address:
    hub = import_extra("huggingface_hub", "hub")
    try:
        uri = hub.parse_hf_uri(address.removesuffix("/"))
    except ValueError as error:
        raise InputError(f"{address!r} is not of the form hf://owner/repo/file. {one_line(error)}") from error
    if uri.type == "bucket":
        raise InputError(f"{address} is in a bucket, which has no versions. Download it with `hf buckets cp`.")
    if not (uri.path_in_repo or is_repo(address)):
        raise InputError(f"{address!r} is not of the form hf://owner/repo/file: it names no file.")
    return _Address(uri.type, uri.id, uri.revision, uri.path_in_repo)


def _fetch(parts: _Address, label: str) -> Path:
    hub = import_extra("huggingface_hub", "hub")
    _log.info("Fetching %s from %s", parts.file, parts.repo)
    with _explained(parts, label):
        return Path(hub.hf_hub_download(parts.repo, parts.file, revision=parts.revision, repo_type=parts.kind))


@contextmanager
def _explained(parts: _Address, label: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        # The library reports a refused token as a connection problem, with the Hub's answer as the cause.
        refusal = error if hasattr(error, "response") else error.__cause__
        if getattr(getattr(refusal, "response", None), "status_code", None) in (401, 403, 404):
            raise InputError(f"cannot fetch {label}: {_explain(refusal, parts)}") from error
        is_bad_name = isinstance(error, ValueError) and not isinstance(error, OSError)
        raise (InputError if is_bad_name else OnnxchainError)(f"cannot fetch {label}: {one_line(error)}") from error


def _explain(refusal: BaseException | None, parts: _Address) -> str:
    """Say why the Hub has refused a download, and quote its own reason."""
    errors = import_extra("huggingface_hub.errors", "hub")
    causes = {
        errors.GatedRepoError: f"{parts.repo} is gated. Ask for access on its page, then run `hf auth login`.",
        errors.RevisionNotFoundError: f"{parts.repo} has no revision {parts.revision or 'main'!r}.",
        errors.EntryNotFoundError: f"the file was not found in {parts.repo}.",
    }
    other = f"{parts.repo} was not found. Check the name or, for a private one, run `hf auth login`."
    cause = next((text for kind, text in causes.items() if isinstance(refusal, kind)), other)
    reason = " ".join((getattr(refusal, "server_message", None) or "").split())
    return f"{cause} The Hub says: {reason}" if reason else cause
