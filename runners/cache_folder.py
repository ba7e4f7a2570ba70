"""Where results are kept between runs."""

from __future__ import annotations

import os
from pathlib import Path

import platformdirs


def cache_folder() -> Path:
    """`ONNXCHAIN_CACHE_DIR`, or else the user's cache folder. It may not exist yet."""
    return Path(os.environ.get("ONNXCHAIN_CACHE_DIR") or platformdirs.user_cache_dir("onnxchain")).expanduser()
