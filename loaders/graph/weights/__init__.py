"""Weights that stay on disk: byte ranges of files, the store that tracks them, atomic writes and file locks."""

from typing import TYPE_CHECKING

from onnxchain import _lazy

if TYPE_CHECKING:
    from onnxchain.loaders.graph.weights.atomic_write import (
        TEMPORARY_PREFIX as TEMPORARY_PREFIX,
        Staging as Staging,
        staging as staging,
        sweep_folder as sweep_folder,
        write_file as write_file,
    )
    from onnxchain.loaders.graph.weights.file_ranges import (
        MAX_OPEN_FILES as MAX_OPEN_FILES,
        DataFile as DataFile,
        ScratchFile as ScratchFile,
        SourceFile as SourceFile,
        Span as Span,
        writing_to_tmpdir as writing_to_tmpdir,
    )
    from onnxchain.loaders.graph.weights.locks import is_locked as is_locked, locked as locked
    from onnxchain.loaders.graph.weights.store import (
        LARGE_TENSOR_BYTES as LARGE_TENSOR_BYTES,
        TOKEN_PREFIX as TOKEN_PREFIX,
        Weight as Weight,
        WeightStore as WeightStore,
        clear_stub as clear_stub,
        decode_if_text as decode_if_text,
        external_entries as external_entries,
        set_external_data as set_external_data,
    )
else:
    __getattr__, __dir__ = _lazy.attach(__name__)
