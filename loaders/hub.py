"""Downloading files from the Hugging Face Hub, given as `hf://[datasets/]owner/repo[@revision]/file`."""

from __future__ import annotations

import importlib.util
import logging
import posixpath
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


def validate_address(address: str) -> None:
    """Raise `InputError` for a malformed address. Without huggingface_hub, only a download fails."""
    if importlib.util.find_spec("huggingface_hub"):
        _parse(address)


def downloaded_copy(address: str) -> str | None:
    """Return the path of the copy that was last downloaded, without asking the Hub."""
    if importlib.util.find_spec("huggingface_hub") is None:
        return None
    parts, hub = _parse(address), import_extra("huggingface_hub", "hub")
    found = hub.try_to_load_from_cache(parts.repo, parts.file, revision=parts.revision, repo_type=parts.kind)
    return found if isinstance(found, str) else None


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
        uri = hub.parse_hf_uri(address)
    except ValueError as error:
        raise InputError(f"{address!r} is not of the form hf://owner/repo/file. {one_line(error)}") from error
    if uri.type == "bucket":
        raise InputError(f"{address} is in a bucket, which has no versions. Download it with `hf buckets cp`.")
    if not uri.path_in_repo:
        raise InputError(f"{address!r} is not of the form hf://owner/repo/file: it names no file.")
    return _Address(uri.type, uri.id, uri.revision, uri.path_in_repo)


def _fetch(parts: _Address, label: str) -> Path:
    hub = import_extra("huggingface_hub", "hub")
    _log.info("Fetching %s from %s", parts.file, parts.repo)
    try:
        return Path(hub.hf_hub_download(parts.repo, parts.file, revision=parts.revision, repo_type=parts.kind))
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
