"""Make SmolLM2 at 4 bits with onnxchain and with onnxruntime-genai's builder, and measure both in genai on one thread.

python benchmarks/generation.py WORKLOAD [--folders BUILDER OURS ...]

WORKLOAD is the folder smollm2 of workloads.py. KL is against its float model, for the tokens of test.txt, each given
alone on the cache. A time is the median of rounds in which the folders take turns.
"""

import argparse
import json
import statistics
import sys
import tempfile
import time
from pathlib import Path

from processes import ONNXCHAIN, measure, print_table

REPO = "HuggingFaceTB/SmolLM2-135M-Instruct"
SHORT, LONG, TIMED, ROUNDS, PROMPT, TEXTS = 16, 2000, 24, 3, 8, 8


def make(workload, folder):
    """Return each tool's folder and cost."""
    builder = [sys.executable, "-m", "onnxruntime_genai.models.builder", "-m", REPO, "-p", "int4", "-e", "cpu"]
    builder += ["-o", folder / "builder", "-c", folder / "downloads", "--extra_options", "hf_token=false"]
    text = ["--text", workload / "calib.txt"]
    quantize = json.dumps({"QuantizeWeights": {"target": "genai", "inputs": {"text": {"file": str(text[1])}}}})
    steps = ["apply", f"hf://{REPO}", f"{folder}/steps/", "Fuse: genai", quantize]
    search = [
        "optimize",
        f"hf://{REPO}",
        f"{folder}/optimize/",
        "--target",
        "genai",
        *text,
        "--tolerance",
        "{kl: 0.06}",
    ]
    commands = {"builder": builder, "steps": [*ONNXCHAIN, *steps], "optimize": [*ONNXCHAIN, *search]}
    return {folder / name: measure(command, timeout=900) for name, command in commands.items()}


class Folder:
    def __init__(self, path):
        import onnxruntime_genai as genai

        config = genai.Config(str(path))
        config.overlay(json.dumps({"model": {"decoder": {"session_options": {"intra_op_num_threads": 1}}}}))
        self.genai, self.model = genai, genai.Model(config)

    def start(self, tokens):
        options = self.genai.GeneratorParams(self.model)
        options.set_search_options(max_length=LONG + 2 * TIMED, do_sample=False)
        generator = self.genai.Generator(self.model, options)
        return generator, self.seconds(generator, tokens)

    def seconds(self, generator, tokens):
        started = time.process_time()
        generator.append_tokens(tokens)
        return time.process_time() - started

    def logits(self, tokens):
        """Yield the scores after each token that follows the prompt."""
        generator, _ = self.start(tokens[:PROMPT])
        for number in range(PROMPT, len(tokens)):
            generator.append_tokens(tokens[number : number + 1])
            yield generator.get_output("logits")[0, -1]


def judge(workload, paths):
    """Return KL, and the milliseconds of the first and of a later token after a short and a long prompt."""
    import numpy as np
    import quality

    feeds = [dict(np.load(file)) for file in sorted(workload.glob("test/*.npz"))[:TEXTS]]
    texts = [feed["input_ids"][0].astype(np.int32) for feed in feeds]
    reference = quality.session(workload / "model.onnx")
    wanted = quality.log_softmax(np.concatenate([reference.run(["logits"], feed)[0][0, PROMPT:] for feed in feeds]))
    folders, prompt = [Folder(path) for path in paths], np.resize(np.concatenate(texts), LONG + TIMED)
    found = (quality.log_softmax(np.array([row for text in texts for row in each.logits(text)])) for each in folders)
    figures = [[float((np.exp(wanted) * (wanted - each)).sum(-1).mean())] for each in found]
    for length in SHORT, LONG:
        first, later = ([[] for _ in folders] for _ in range(2))
        for _ in range(ROUNDS * (5 if length == SHORT else 1)):
            started = [each.start(prompt[:length]) for each in folders]
            for number, (each, (generator, seconds)) in enumerate(zip(folders, started, strict=True)):
                first[number].append(seconds)
                later[number] += [each.seconds(generator, prompt[n : n + 1]) for n in range(length, length + TIMED)]
        for own, *times in zip(figures, first, later, strict=True):
            own += [1000 * statistics.median(each) for each in times]
    return figures


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workload", type=Path)
    parser.add_argument("--folders", type=Path, nargs="+", help="judge these, the builder's first, and make none")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        made = dict.fromkeys(options.folders) if options.folders else make(options.workload, Path(folder))
        if failed := [path.name for path, cost in made.items() if not (cost or options.folders)]:
            sys.exit(f"failed: {', '.join(failed)}")
        figures = judge(options.workload, made)
    rows, missed, costs = [], False, list(made.values())
    for (path, cost), own in zip(made.items(), figures, strict=True):
        making = [f"{cost.seconds:.0f}", f"{cost.megabytes:,.0f}"] if cost else ["", ""]
        rows.append([path.name, f"{own[0]:.3f}", *(f"{ms:,.1f}" for ms in own[1:]), *making])
        limits = [figures[0][0] / 5, *figures[0][1:]]
        is_worse = any(a > b for a, b in zip(own, limits, strict=True)) or (
            cost and cost.megabytes > costs[0].megabytes
        )
        missed |= own is not figures[0] and bool(is_worse)
    times = [f"{kind} after {length:,}, ms" for length in (SHORT, LONG) for kind in ("First token", "Token")]
    print_table(["Made by", "KL", *times, "Seconds", "Peak MB"], rows)
    sys.exit("missed a target" if missed else 0)


if __name__ == "__main__":
    main()
