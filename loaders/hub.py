"""Downloading models from the Hugging Face Hub, given as `hf://owner/repo/file` or `hf://owner/repo@revision/file`."""

from __future__ import annotations

import logging
import posixpath
import re
from pathlib import Path

from onnxchain.errors import InputError, OnnxchainError, import_extra, one_line
from onnxchain.loaders.graph.io import data_locations

_log = logging.getLogger(__name__)
_ADDRESS = re.compile(r"hf://(?P<repo>[^/@]+/[^/@]+)(?:@(?P<revision>[^/]+))?/(?P<file>.+)")


def is_address(location: object) -> bool:
    """Return whether a location is an `hf://` address."""
    return isinstance(location, str) and location.startswith("hf://")


def parse_address(address: str) -> tuple[str, str | None, str]:
    """Split an `hf://` address into its repository, revision (None if absent) and file."""
    match = _ADDRESS.fullmatch(address)
    if not match:
        raise InputError(f"{address!r} is not of the form hf://owner/repo/file.")
    return match["repo"], match["revision"], match["file"]


def fetch_model(address: str, with_data: bool) -> Path:
    """Download a model into the Hub's local cache and return its path. `with_data` fetches its external data too."""
    repo, revision, file = parse_address(address)
    path = _fetch(repo, revision, file)
    # The snapshot folder is named after its commit. Fetching data from that commit ensures that it matches the model.
    commit = path.parents[file.count("/")].name
    for location in sorted(data_locations(path)) if with_data else ():
        if not location.startswith(("/", "..")):  # read_model rejects such locations, and says why
            _fetch(repo, commit, posixpath.join(posixpath.dirname(file), location))
    return path


def _fetch(repo: str, revision: str | None, file: str) -> Path:
    hub = import_extra("huggingface_hub", "hub")
    _log.info("Fetching %s from %s", file, repo)
    try:
        return Path(hub.hf_hub_download(repo, file, revision=revision))
    except Exception as error:
        status = getattr(getattr(error, "response", None), "status_code", None)
        if status in (401, 403, 404) or (isinstance(error, ValueError) and not isinstance(error, OSError)):
            raise InputError(
                f"hf://{repo}/{file} was not found. Check the name or, for a private model, run `hf auth login`."
            ) from error
        raise OnnxchainError(f"cannot fetch hf://{repo}/{file}: {one_line(error)}") from error
