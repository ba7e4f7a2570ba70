"""Judge changed models of a workload, without onnxchain: size, speed and accuracy.

    python benchmarks/quality.py WORKLOAD_DIR MODEL.onnx ...

Speed is CPU time on one thread of ONNX Runtime, taken in turns with the float model. For a
decoder it is that of one new token after a prompt.
"""

from __future__ import annotations

import sys
import time
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort

Feed = dict[str, np.ndarray]
ROUNDS = 25


def session(path: Path) -> ort.InferenceSession:
    options = ort.SessionOptions()
    options.intra_op_num_threads = 1
    options.log_severity_level = 4
    return ort.InferenceSession(path, options)


def megabytes(path: Path) -> float:
    tensors = onnx.load(path, load_external_data=False).graph.initializer
    files = {path.parent / e.value for t in tensors for e in t.external_data if e.key == "location"}
    return sum(file.stat().st_size for file in {path, *files}) / 1e6


def log_softmax(scores: np.ndarray) -> np.ndarray:
    shifted = scores - scores.max(-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))


def next_token(model: ort.InferenceSession, prompt: Feed) -> Feed:
    logits, *cache = model.run(None, prompt)
    length = prompt["input_ids"].shape[1]
    return {
        "input_ids": logits[:, -1:].argmax(-1),
        "attention_mask": np.ones((1, length + 1), np.int64),
        "position_ids": np.array([[length]]),
    } | dict(zip((name for name in prompt if name.startswith("past")), cache, strict=True))


def speedups(models: list[ort.InferenceSession], feed: Feed) -> list[float]:
    """Return how many times as fast as the first model each of the others is."""
    times: list[list[float]] = [[] for _ in models]
    for _ in range(ROUNDS):
        for model, taken in zip(models, times, strict=True):
            model.run(None, feed)  # brings its weights back into the processor's cache
            start = time.process_time()
            model.run(None, feed)
            taken.append(time.process_time() - start)
    return [float(np.median(np.divide(times[0], own))) for own in times[1:]]


def judge(workload: Path, path: Path) -> dict[str, float]:
    """`error` is the mean KL divergence of class scores, and otherwise the mean of 1 - cosine over rows."""
    reference, candidate = session(workload / "model.onnx"), session(path)
    output = reference.get_outputs()[0].name
    feeds = [dict(np.load(file)) for file in sorted(workload.glob("test/*.npz"))]
    errors, same = [], []
    for feed in feeds:
        wanted, got = (model.run([output], feed)[0] for model in (reference, candidate))
        if output == "logits":
            p, q = log_softmax(wanted), log_softmax(got)
            errors.append((np.exp(p) * (p - q)).sum(-1).ravel())
            same.append((p.argmax(-1) == q.argmax(-1)).ravel())
        else:
            norms = np.linalg.norm(wanted, axis=-1) * np.linalg.norm(got, axis=-1)
            errors.append(1 - ((wanted * got).sum(-1) / norms).ravel())
    timed = next_token(reference, feeds[0]) if "position_ids" in feeds[0] else feeds[0]
    figures = {"mb": megabytes(path), "speedup": speedups([reference, candidate], timed)[0]}
    figures["error"] = float(np.concatenate(errors).mean())
    return figures | ({"top1": float(np.concatenate(same).mean())} if same else {})


if __name__ == "__main__":
    for argument in sys.argv[2:]:
        print(argument, {key: float(f"{value:.3g}") for key, value in judge(Path(sys.argv[1]), Path(argument)).items()})
