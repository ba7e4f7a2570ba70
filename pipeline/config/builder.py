"""Validating the sections of a config and turning them into chains and checks."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from onnxchain import _system
from onnxchain.errors import did_you_mean
from onnxchain.loaders import hub
from onnxchain.loaders.frameworks.onnx_from_transformers import OnnxFromTransformers
from onnxchain.loaders.frameworks.torch_module import TorchModule, pretrained_module
from onnxchain.loaders.graph.io import require_file
from onnxchain.loaders.onnx_from_path import OnnxFromPath
from onnxchain.loaders.pretrained import folders
from onnxchain.pipeline.config import document
from onnxchain.pipeline.config.binder import Binder
from onnxchain.pipeline.config.chains import Config, Model
from onnxchain.pipeline.config.checks import ModelOnRunner, ModuleReference, read_checks, read_inputs
from onnxchain.pipeline.config.declarations import find_step, takes_input, takes_input_optionally
from onnxchain.pipeline.config.document import ABSENT, Entry, wrap
from onnxchain.pipeline.config.saved_files import SAVING_STEPS, SavedFiles
from onnxchain.runner_types import DEFAULT, backend_names, backend_type, implied_options
from onnxchain.runners.base import Backend
from onnxchain.runners.inputs.spec import Inputs, shared

_WITH_OPTIONS = re.compile(r"([\w.-]+):\s*(\{.*)", re.DOTALL)
"""A runner's type with options, as in `openvino: {device: GPU}`."""


class ConfigBuilder:
    """Builds a `Config` from sections whose variables are already expanded."""

    def __init__(self, folder: Path, sections: Mapping[str, Entry], needs_files: bool = True) -> None:
        """If `needs_files` is false, a missing model file is not an error until the model is read."""
        self._binder = Binder(folder, lambda entry: self._chain_of(entry, "a model"), self.runner)
        self._config = Config()
        self._needs_files = needs_files
        self._declared = sections.get("models", ABSENT).mapping("models")
        self._building: list[str] = []
        self._files: dict[str, OnnxFromPath | OnnxFromTransformers] = {}
        self._modules: dict[TorchModule, TorchModule] = {}
        self._saved = SavedFiles()
        self._backends: dict[str, Backend] = {}
        for name, entry in sections.get("runners", ABSENT).mapping("runners").items():
            self._backends[name] = self._backend(name, entry)
        self._inputs = read_inputs(sections.get("inputs", ABSENT), self._binder)
        self._checks = sections.get("checks", ABSENT).items()

    def build(self) -> Config:
        for name, entry in self._declared.items():
            self._model(name, entry)
        for entry in self._checks:
            checks = read_checks(entry, self._binder, self._inputs, self._side)
            for check in checks:
                self._saved.require_two_models(entry, check, self._config)
            self._config.checks += checks
        self._saved.require_fresh_sources(self._config)
        return self._config

    def _model(self, name: str, used_at: Entry) -> Model:
        if name in self._building:
            raise used_at.error(f"models depend on each other in a cycle: {' → '.join([*self._building, name])}.")
        if len(self._building) > 2 * document.MAX_DEPTH:
            raise used_at.error("too many models are listed before their sources. List each model after its source.")
        if name not in self._config.models:
            self._building.append(name)
            self._config.models[name] = self._read_model(name, self._declared[name])
            self._building.pop()
        return self._config.models[name]

    def _read_model(self, name: str, entry: Entry) -> Model:
        what = f"model {name!r}"
        if isinstance(entry.value, dict) and list(entry.value) == [TorchModule.__name__]:
            origin, entries = None, [entry]
        elif isinstance(entry.value, dict):
            keys = entry.mapping(what, ("from", "steps"))
            origin = keys.get("from")
            entries = keys["steps"].items() if "steps" in keys else []
        else:
            origin, entries = (None, entry.items()) if isinstance(entry.value, list) else (entry, [])
        chain = None if origin is None else self._chain_of(origin, f"the source of {what}")
        steps = []
        # A nested list comes from a variable that holds several steps.
        for step in (step for listed in entries for step in listed.items()):
            chain = self._step(step, chain)
            steps.append(chain)
        if chain is None:
            raise entry.error(f"{what} needs a path, `from` or a step that reads a model.")
        return Model(chain, origin.text(what) if origin and not isinstance(origin.value, dict) else None, tuple(steps))

    def _chain_of(self, entry: Entry, what: str) -> object:
        if isinstance(entry.value, dict) and entry.value.keys() & {TorchModule.__name__, "script"}:
            return self._module(entry.value.get(TorchModule.__name__, entry))
        text = entry.text(what)
        if text not in self._declared and (script := re.fullmatch(r"(.+\.py)(?::(\w+))?", text)):
            return self._module(document.wrap({"script": script[1], "name": script[2] or "build"}, entry.place))
        # In `m.onnx: m.onnx`, the value means the file and not the model that is being defined.
        if text in self._declared and not ([text] == self._building[-1:] and Path(text).suffix):
            return self._model(text, entry).chain
        path = self._binder.path(text)
        if self._declared and entry.place and not (_system.has_separator(text) or "." in text or Path(path).exists()):
            raise entry.error(f"unknown model {text!r}.{did_you_mean(text, self._declared)}")
        if path not in self._files:
            if saver := self._saved.saver_of(path):
                return saver  # any file already at that path is from an earlier run
            with entry.blamed():
                is_export = folders.needs_export(path)
            self._files[path] = OnnxFromTransformers(path) if is_export else self._source(entry, OnnxFromPath(path))
        return self._files[path]

    def _module(self, entry: Entry) -> TorchModule:
        """Return the same object each time that a function is named, so that it builds its module only once."""
        module = self._binder.build(TorchModule, entry, TorchModule.__name__)
        with entry.blamed():
            require_file(Path(module.script or ""))
        return self._modules.setdefault(module, module)

    def _source(self, entry: Entry, loader: OnnxFromPath) -> OnnxFromPath:
        with entry.blamed():
            if hub.is_address(loader.path):
                hub.validate_address(str(loader.path))
            elif self._needs_files and not folders.is_folder(loader.path):
                require_file(Path(loader.path))
        self._config.sources.append((entry, loader))
        return loader

    def _step(self, entry: Entry, chain: object) -> object:
        if isinstance(entry.value, dict):
            if len(entry.value) != 1:
                raise entry.error("a step is one name, with its arguments indented under it or in braces.")
            ((name, arguments),) = entry.value.items()
        else:
            name, arguments = entry.text("a step"), Entry(None, entry.place)
        with entry.blamed():
            step = find_step(name)
        if takes_input(step) == (chain is None) and not takes_input_optionally(step):
            if chain is None:
                raise entry.error(f"{name} needs a model. Give `from`, or start with OnnxFromPath.")
            raise entry.error(f"{name} can only come first.")
        if step is TorchModule:
            return self._module(arguments)
        inputs = None if self._inputs == Inputs() else shared(self._inputs)
        loader: object = self._binder.build(step, arguments, name, *([] if chain is None else [chain]), inputs=inputs)
        if isinstance(loader, SAVING_STEPS):
            self._saved.add(entry, loader)
        return self._source(entry, loader) if isinstance(loader, OnnxFromPath) else loader

    def _backend(self, name: str, entry: Entry) -> Backend:
        options = entry.mapping(f"runner {name!r}") if not isinstance(entry.value, str) else {"type": entry}
        kind = options.pop("type", Entry(name, entry.place))
        type_name = kind.text("a runner's type")
        with kind.blamed():
            declaration = backend_type(type_name)
            options |= {key: wrap(value, entry.place) for key, value in implied_options(type_name, options).items()}
        backend: Backend = self._binder.build(declaration, Entry(options, entry.place), f"runner {name!r}")
        # A bare name such as python3.12 is looked up on the PATH, unless the config's folder has such a file.
        given = str(options["python"].value) if "python" in options else "/"
        if backend.python and not _system.has_separator(given) and not Path(backend.python).exists():
            return replace(backend, python=given)
        return backend

    def runner(self, entry: Entry) -> Backend:
        """Return the backend for a name, a type with options as on the command line, or a mapping with a `type`."""
        if isinstance(entry.value, dict):
            return self._backend(DEFAULT, entry)
        name = entry.text("a runner")
        if name not in self._backends and (found := _WITH_OPTIONS.fullmatch(name)):
            return self._backend(found[1], document.parse(found[2], entry.place or name, with_lines=False))
        if name not in self._backends:
            if name != DEFAULT and name not in backend_names():
                raise entry.error(f"unknown runner {name!r}.{did_you_mean(name, [*self._backends, *backend_names()])}")
            self._backends[name] = self._backend(name, Entry(None, entry.place))
        return self._backends[name]

    def _side(self, entry: Entry, is_reference: bool) -> ModelOnRunner | ModuleReference:
        module = self._chain_of(entry, "a side of a check") if isinstance(entry.value, dict) else None
        if isinstance(module, TorchModule):
            return ModuleReference(f"{Path(module.script or '').name}:{module.name}", module)
        text = entry.text("a side of a check")
        model, _, runner = text.rpartition("@")
        with_options = re.fullmatch(f"(.+?)@({_WITH_OPTIONS.pattern})", text, re.DOTALL)
        # The @ may be part of a path or of a model's name.
        has_runner = model and (with_options or not _system.has_separator(runner)) and text not in self._declared
        model, runner = with_options.group(1, 2) if with_options else (model, runner)
        if not has_runner or Path(self._binder.path(text)).is_file():
            model, runner = text, DEFAULT
        if (
            is_reference
            and model == text
            and model not in self._declared
            and folders.has_weights(self._binder.path(model))
        ):
            module = pretrained_module(self._binder.path(model))
            return ModuleReference(model, self._modules.setdefault(module, module))
        backend = self.runner(Entry(runner, entry.place))
        chain = self._chain_of(Entry(model, entry.place), "a model")
        if isinstance(chain, TorchModule):
            if model != text:
                raise entry.error(f"{model!r} is a PyTorch module, which takes no runner.")
            return ModuleReference(model, chain)
        if model not in self._declared:
            self._config.models[model] = Model(chain, model)
        return ModelOnRunner(model, runner, backend)
