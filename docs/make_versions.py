"""Write runners/onnxrt_versions.json: what each release of ONNX Runtime first ran on the CPU.

    python docs/make_versions.py FOLDER

It installs the last patch of each release into FOLDER, and asks each one. Run it with Python 3.11, which all of them
support, after adding a new release to the list. Releases before 1.16 do not list their kernels.
"""

import json
import os
import subprocess
import sys
from pathlib import Path

RELEASES = "1.16 1.17 1.18 1.19 1.20 1.21 1.22 1.23 1.24 1.25 1.26 1.27 1.28 1.29 1.30 1.31 1.32"
TABLE = Path(__file__).resolve().parent.parent / "runners" / "onnxrt_versions.json"


def features():
    """Yield pairs of a subject, such as a version of an op, and something that this process's release has of it."""
    import onnxruntime
    from onnxruntime.capi import onnxruntime_pybind11_state as state

    for line in sys.stdin:
        subject, model = json.loads(line)
        try:
            onnxruntime.InferenceSession(bytes.fromhex(model), providers=["CPUExecutionProvider"])
        except Exception:
            continue
        yield subject, ""
    schemas = state.get_all_operator_schema()
    versions = {(schema.domain, schema.name, schema.since_version) for schema in schemas}
    for kernel in state.get_all_opkernel_def():
        if kernel.provider == "CPUExecutionProvider":
            first, last = kernel.version_range
            types = [name for names in kernel.type_constraints.values() for name in names if name.startswith("tensor")]
            # An open range holds only for the version that it starts with.
            for version in range(first, (last if last < 1000 else first) + 1):
                if version == first or (kernel.domain, kernel.op_name, version) in versions:
                    subject = f"{kernel.domain}::{kernel.op_name}-{version}".removeprefix("::")
                    yield from ((subject, name) for name in ("", *types))
    for schema in schemas:
        if schema.domain == "com.microsoft":
            subject = f"{schema.domain}::{schema.name}-{schema.since_version}"
            yield from ((subject, f"attribute {name}") for name in schema.attributes)
            yield from ((subject, f"input {number}") for number in range(len(schema.inputs)))


def probes():
    """Yield a tiny model for each IR version and each opset."""
    from onnx import IR_VERSION, defs, parser

    headers = {f"IR version {n}": (n, '"": 7') for n in range(3, IR_VERSION + 1)}
    headers |= {f"opset {n}": (7, f'"": {n}') for n in range(7, defs.onnx_opset_version() + 1)}
    headers |= {f"opset {n} of ai.onnx.ml": (7, f'"": 7, "ai.onnx.ml": {n}') for n in range(1, 9)}
    for subject, (ir, opsets) in headers.items():
        text = f"<ir_version: {ir}, opset_import: [{opsets}]> g (float[1] x) => (float[1] y) {{ y = Identity(x) }}"
        yield json.dumps([subject, parser.parse_model(text).SerializeToString().hex()])


def main(folder):
    table = {}
    for release in RELEASES.split():
        packages = [f"onnxruntime=={release}.*", "numpy<2" if release < "1.19" else "numpy"]
        if not (folder / release).exists():
            subprocess.run([sys.executable, "-m", "pip", "install", "-qt", folder / release, *packages], check=True)
        environment = os.environ | {"PYTHONPATH": str(folder / release), "ORT_DISABLE_TELEMETRY": "1"}
        options = {"input": "\n".join(probes()), "env": environment, "text": True, "stdout": subprocess.PIPE}
        for subject, feature in json.loads(subprocess.run([sys.executable, __file__], check=True, **options).stdout):
            table.setdefault(subject, {}).setdefault(feature, release)
    lines = []
    for subject, own in sorted(table.items()):  # what came together with its subject goes without saying
        if "" in own:
            later = {feature: release for feature, release in sorted(own.items()) if not feature or release > own[""]}
            lines.append(f"{json.dumps(subject)}: {json.dumps(later)}")
    TABLE.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main(Path(sys.argv[1])) if sys.argv[1:] else print(json.dumps(list(features())))
