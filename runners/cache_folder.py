"""The location of the on-disk cache."""

from __future__ import annotations

import os
from pathlib import Path

import platformdirs


def cache_folder() -> Path:
    """Return `ONNXCHAIN_CACHE_DIR` if it is set, or else the user's cache folder. The folder may not exist yet."""
    return Path(os.environ.get("ONNXCHAIN_CACHE_DIR") or platformdirs.user_cache_dir("onnxchain")).expanduser()
