"""Start-up, growth with the number of nodes, and `compare` against `polygraphy run`.

    python benchmarks/overheads.py --peers PYTHON MODEL...

Each model needs its feed as the .npz file beside it.
"""

import argparse
import io
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

from processes import ONNXCHAIN, in_turns, print_table

ROOT = Path(__file__).resolve().parent.parent
FIRST_RELEASE = "be5ed7e"
MAKE_BLOCKS = "import sys, onnx, matching; onnx.save(matching.model_of(int(sys.argv[2]), False), sys.argv[1])"
REWRITE = (
    "Rewrite: {rules: [{pattern: 'a = Neg(x) b = Abs(x) c = Add(a, b) y = Mul(c, k)', "
    "replacement: 'y = my.Block<gain=@k>(x)'}]}"
)
# Ten nodes a block: some to fold, some to merge, some that stay.
MAKE_CHAIN = """
import sys, onnx
blocks = int(sys.argv[2]) // 10
body = " ".join(
    f"c{i} = Constant<value_float = {i + 2}.0>() d{i} = Sqrt(c{i}) m{i} = Mul(x{i}, d{i}) s{i} = Shape(m{i}) "
    f"n{i} = Slice(s{i}, zero, one) t{i} = Concat<axis = 0>(n{i}, rest) r{i} = Reshape(m{i}, t{i}) "
    f"p{i} = Softmax(r{i}) f{i} = Flatten(p{i}) x{i + 1} = Identity(f{i})"
    for i in range(blocks)
)
head = f'<ir_version: 8, opset_import: ["": 17]> g (float[n, 8] x0) => (float[n, 8] x{blocks})'
weights = "<int64[1] zero = {0}, int64[1] one = {1}, int64[2] rest = {2, 4}>"
onnx.save(onnx.parser.parse_model(f"{head} {weights} {{ {body} }}"), sys.argv[1])
"""
SAVE_FEED = "import sys, numpy, polygraphy.json as j; j.save_json([dict(numpy.load(sys.argv[1]))], sys.argv[2])"
POLYGRAPHY = "import sys; from polygraphy.tools._main import main; sys.exit(main())"


def start_up(folder: Path) -> None:
    simplify = [*ONNXCHAIN, "apply", ROOT / "configs/models/demo.onnx", folder / "out.onnx", "Simplify"]
    rows = []
    for name, command, module in (("--help", [*ONNXCHAIN, "--help"], "click"), ("apply … Simplify", simplify, "numpy")):
        costs = in_turns({"ours": command, "bare": [sys.executable, "-c", f"import {module}"]}, 21)
        ours, bare = (cost.seconds for cost in costs.values())
        rows.append([f"`{name}`", f"{ours:.3f}", f"`import {module}`", f"{bare:.3f}", f"{ours / bare:.1f}"])
    print_table(["Command", "Seconds", "Beside", "Seconds", "Ratio"], rows)


def first_release(folder: Path) -> list[object]:
    """Return the command of the first release, which is taken from the repository's history."""
    archive = subprocess.run(["git", "archive", FIRST_RELEASE], cwd=ROOT, check=True, stdout=subprocess.PIPE).stdout
    with tarfile.open(fileobj=io.BytesIO(archive)) as files:
        files.extractall(folder)
    subprocess.run([sys.executable, "-m", "compileall", "-q", folder], check=True)
    return ["env", f"PYTHONPATH={folder}", *ONNXCHAIN]


def growth(folder: Path, runs: int) -> None:
    rows, released = [], first_release(folder / FIRST_RELEASE)
    for step, script in (("FoldConstants", MAKE_CHAIN), ("Simplify", MAKE_CHAIN), (REWRITE, MAKE_BLOCKS)):
        small, large = folder / "small.onnx", folder / "large.onnx"
        for path, count in ((small, 10_000), (large, 100_000)):
            subprocess.run([sys.executable, "-c", script, path, str(count)], check=True, cwd=Path(__file__).parent)
        commands = {
            "small": [*ONNXCHAIN, "apply", small, folder / "out.onnx", step],
            "large": [*ONNXCHAIN, "apply", large, folder / "out.onnx", step],
            "released": [*released, "apply", large, folder / "out.onnx", step],
        }
        times = [cost.seconds for cost in in_turns(commands, runs).values()]
        rows.append([step.partition(":")[0], *(f"{each:.1f} s" for each in times), f"{times[1] / times[2]:.2f}"])
    print_table(["Step", "10,000 nodes", "100,000 nodes", f"The same at {FIRST_RELEASE}", "Ratio"], rows)


def comparing(models: list[Path], python: str, folder: Path, runs: int) -> None:
    """Polygraphy takes one model a command, so it needs two where we need one."""
    rows = []
    folded, feed, outputs = folder / "folded.onnx", folder / "feed.json", folder / "outputs.json"
    for model in models:
        subprocess.run([*ONNXCHAIN, "apply", model, folded, "FoldConstants"], check=True, capture_output=True)
        subprocess.run([python, "-c", SAVE_FEED, model.with_suffix(".npz"), feed], check=True, capture_output=True)
        run, options = [python, "-c", POLYGRAPHY, "run"], ["--onnxrt", "--load-inputs", feed]
        commands = {
            "ours": [*ONNXCHAIN, "compare", model, folded, "--inputs", model.with_suffix(".npz")],
            "save": [*run, model, *options, "--save-outputs", outputs],
            "load": [*run, folded, *options, "--load-outputs", outputs],
        }
        ours, *theirs = in_turns(commands, runs).values()
        seconds, megabytes = sum(cost.seconds for cost in theirs), max(cost.megabytes for cost in theirs)
        rows.append([model.stem, f"{ours.seconds:.1f} / {ours.megabytes:.0f}", f"{seconds:.1f} / {megabytes:.0f}"])
    print_table(["Seconds / peak MB", "`compare`", "`polygraphy run`"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="*", type=Path)
    parser.add_argument("--peers", default=sys.executable)
    parser.add_argument("--runs", type=int, default=3)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        start_up(Path(folder))
        growth(Path(folder), arguments.runs)
        comparing(arguments.models, arguments.peers, Path(folder), arguments.runs)


if __name__ == "__main__":
    main()
