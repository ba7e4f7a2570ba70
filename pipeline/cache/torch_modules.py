"""The digest of a PyTorch module, which enters the cache keys of the steps that take it."""

from __future__ import annotations

import hashlib
import os
import re
import sys
from pathlib import Path
from typing import Any

from onnxchain.loaders.frameworks.torch_module import TorchModule
from onnxchain.loaders.frameworks.torch_values import leaves, to_array
from onnxchain.pipeline.cache.hashing import FileDigests, digest_of


def module_digest(step: TorchModule, module: Any, files: FileDigests) -> str:
    """Hash a module's tensors and settings, its script, and all imported code that is not an installed package.

    The installed packages are in the key of each step that uses a framework.
    """
    content = hashlib.sha256()
    for name, inner in module.named_modules():
        content.update(re.sub(r" at 0x\w+", "", repr((name, type(inner), _settings(inner)))).encode())
        for path, tensor in leaves(vars(inner)):
            array = to_array(tensor) if hasattr(tensor, "detach") else tensor
            content.update(repr((path, array.dtype, array.shape)).encode() + array.tobytes())
    installed = (sys.prefix, sys.base_prefix)
    imported = {
        vars(each).get("__file__")
        for name, each in list(sys.modules.items())
        if each and hasattr(each, "__dict__") and not name.startswith(("onnxchain", "__"))
    }
    own = sorted(
        path for path in imported if isinstance(path, str) and not path.startswith(installed) and os.path.isfile(path)
    )
    return digest_of("module", content.hexdigest(), [files.content(Path(path)) for path in (step.script, *own) if path])


def _settings(module: Any) -> dict[str, Any]:
    return {
        name: value
        for name, value in vars(module).items()
        if name not in ("_modules", "_parameters", "_buffers", "training")
    }
