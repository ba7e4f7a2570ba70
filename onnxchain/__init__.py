"""Change ONNX models through lazy chains of steps, and show that they still compute the same thing."""

import os
from typing import TYPE_CHECKING

from onnxchain import _lazy
from onnxchain._version import __version__ as __version__

if TYPE_CHECKING:
    from onnxchain.comparators import *  # noqa: F403
    from onnxchain.loaders import *  # noqa: F403
    from onnxchain.pipeline import *  # noqa: F403
    from onnxchain.runners import *  # noqa: F403
else:
    # Git on Windows checks the links to the four sub-packages out as plain files. The folders are one level up.
    if os.path.isfile(os.path.join(os.path.dirname(__file__), "loaders")):
        __path__.append(os.path.dirname(os.path.dirname(__file__)))  # noqa: F405
    __getattr__, __dir__ = _lazy.attach(__name__)
