"""`SaveOnnx`: write a model to a file."""

from __future__ import annotations

import os
from dataclasses import dataclass
from pathlib import Path
from typing import get_args

from onnxchain import _system
from onnxchain.errors import InputError
from onnxchain.loaders import hub
from onnxchain.loaders.base import FilePath, Transform, immediate
from onnxchain.loaders.graph import Graph
from onnxchain.loaders.graph.io import WeightLayout, write_model
from onnxchain.loaders.pretrained.saving import Layout, write_folder


@dataclass(frozen=True)
class SaveOnnx(Transform):
    """Save a model atomically, and pass it on to the next step.

    Missing folders are created. The step fails if the graph has a cycle, an undefined tensor or a tensor that is
    defined twice.
    """

    path: FilePath
    """The file to write. It may be the file that the model was loaded from. The suffixes `.textproto`, `.json` and
    `.onnxtxt` give ONNX's text formats. A folder, or a path that ends in `/`, gets each part of the model, with the
    configs and the tokenizer that were beside its source."""
    external_data_path: str | None = None
    """Save the weights as external data in this file, relative to the model's folder. `""` means the model's file name
    plus `.data`, which is also the default for a model that is above 2 GB or already had external data."""
    size_threshold: int | None = None
    """When saving external data, tensors smaller than this many bytes stay in the model file. The default is 1024.
    Shapes, axes and scales always stay, because backends cannot read them from external data."""
    all_tensors_to_one_file: bool | None = None
    """If False, write each external tensor to its own file."""
    layout: Layout | None = None
    """For a folder: `optimum`, which transformers.js reads too, or `genai`. The default is the former, with a config
    for onnxruntime-genai too if the model is a plain decoder."""

    def transform(self, graph: Graph) -> None:
        if hub.is_address(self.path):
            raise InputError(f"cannot save to {self.path}. Save to a file, and upload that with `hf upload`.")
        path = Path(self.path).expanduser()
        is_folder = _system.ends_with_separator(os.fspath(self.path)) or (path.is_dir() and path.suffix != ".onnx")
        if self.layout not in (None, *get_args(Layout)):
            raise InputError(f"layout must be optimum or genai, not {self.layout!r}.")
        if is_folder and self.external_data_path:
            raise InputError("in a folder, external data has the name that its layout needs. Give '' to ask for it.")
        graph.validate()
        layout = WeightLayout(
            data_name=None if self.external_data_path is None else os.fspath(self.external_data_path),
            size_threshold=WeightLayout.size_threshold if self.size_threshold is None else self.size_threshold,
            one_file=self.all_tensors_to_one_file is not False,
        )
        if is_folder or (self.layout and not path.suffix):
            write_folder(graph, path, self.layout, layout)
        elif self.layout:
            raise InputError(f"a layout is that of a folder, and {self.path} is a file. End the path with a slash.")
        else:
            write_model(graph, path, layout)


save_onnx = immediate(SaveOnnx)
