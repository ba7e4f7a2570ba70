"""Make the three real models, with real data, on which verdicts and quantization are measured.

    python benchmarks/workloads.py FOLDER [NAME ...]

Each FOLDER/NAME gets model.onnx, calib/*.npz to tune on and test/*.npz to judge by. A text model also gets
tokenizer.json, calib.txt and test.txt. The text is that of Python's own help, and the images are crops of the photos
that come with scikit-image and scikit-learn. It needs those two, torch and transformers.
"""

from __future__ import annotations

import shutil
import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import corpus
import numpy as np
from corpus import Feed


def paragraphs() -> list[str]:
    found = {" ".join(p.split()) for text in topics.values() for p in text.split("\n\n") if not p.startswith(" ")}
    long = sorted(p for p in found if len(p) > 350)
    return [long[i] for i in np.random.default_rng(0).permutation(len(long))]


def save_feeds(folder: Path, feeds: Iterable[Feed]) -> None:
    folder.mkdir(exist_ok=True)
    for number, feed in enumerate(feeds):
        np.savez(folder / f"{number:03}.npz", **feed)


def save_text(folder: Path, repo: str, feed_of: Callable[[np.ndarray], Feed]) -> None:
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(
        str(shutil.copyfile(hf_hub_download(repo, "tokenizer.json"), folder / "tokenizer.json"))
    )
    tokenizer.no_padding()
    tokenizer.enable_truncation(128)
    for part, lines in ("calib", paragraphs()[:64]), ("test", paragraphs()[64:96]):
        (folder / f"{part}.txt").write_text("\n".join(lines) + "\n", encoding="utf-8")
        save_feeds(folder / part, (feed_of(np.array([tokenizer.encode(line).ids])) for line in lines))


def save_images(folder: Path) -> None:
    import skimage.data
    import sklearn.datasets
    from PIL import Image

    named = "astronaut", "chelsea", "coffee", "rocket", "hubble_deep_field"
    photos = [getattr(skimage.data, name)() for name in named]
    photos += [skimage.data.stereo_motorcycle()[0], *sklearn.datasets.load_sample_images().images]
    random = np.random.default_rng(0)

    def crop(photo: np.ndarray) -> Feed:
        side = int(min(photo.shape[:2]) * random.uniform(0.45, 1))
        top, left = (random.integers(0, size - side + 1) for size in photo.shape[:2])
        pixels = np.asarray(Image.fromarray(photo[top : top + side, left : left + side]).resize((224, 224))) / 255
        pixels = (pixels - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
        return {"pixel_values": pixels.astype(np.float32).transpose(2, 0, 1)[None]}

    for part, count in ("calib", 64), ("test", 96):
        save_feeds(folder / part, (crop(photos[i % len(photos)]) for i in range(count)))


def decoder(repo: str) -> Callable[[Path], None]:
    """A language model with a key/value cache, under the names that optimum gives."""

    def make(folder: Path) -> None:
        import torch
        import transformers

        model = transformers.AutoModelForCausalLM.from_pretrained(
            repo, attn_implementation="eager", dtype=torch.float32
        )
        layers = model(torch.ones(1, 1, dtype=torch.long), use_cache=True).past_key_values.layers
        _, heads, _, width = layers[0].keys.shape
        slots = [f"{i}.{kind}" for i in range(len(layers)) for kind in ("key", "value")]

        class Wrapper(torch.nn.Module):
            def __init__(self) -> None:
                super().__init__()
                self.model = model

            def forward(self, ids: Any, mask: Any, positions: Any, *past: Any) -> Any:
                cache = transformers.DynamicCache(list(zip(past[::2], past[1::2], strict=True)))
                out = self.model(
                    ids, attention_mask=mask, position_ids=positions, past_key_values=cache, use_cache=True
                )
                return out.logits, *(t for layer in out.past_key_values.layers for t in (layer.keys, layer.values))

        def feed_of(ids: np.ndarray, past: int = 0) -> Feed:
            batch, length = ids.shape
            return {
                "input_ids": ids,
                "attention_mask": np.ones((batch, past + length), np.int64),
                "position_ids": np.tile(np.arange(past, past + length), (batch, 1)),
            } | {f"past_key_values.{s}": np.zeros((batch, heads, past, width), np.float32) for s in slots}

        example = feed_of(np.full((2, 3), 100), past=4)
        axes = {name: {0: "batch_size", 1: "sequence_length"} for name in ("input_ids", "position_ids", "logits")}
        axes["attention_mask"] = {0: "batch_size", 1: "total_sequence_length"}
        axes |= {f"past_key_values.{s}": {0: "batch_size", 2: "past_sequence_length"} for s in slots}
        axes |= {f"present.{s}": {0: "batch_size", 2: "total_sequence_length"} for s in slots}
        torch.onnx.export(
            Wrapper().eval(),
            tuple(map(torch.from_numpy, example.values())),
            folder / "model.onnx",
            input_names=list(example),
            output_names=["logits", *(f"present.{s}" for s in slots)],
            dynamic_axes=axes,
            opset_version=17,
            dynamo=False,
        )
        save_text(folder, repo, feed_of)

    return make


def minilm(folder: Path) -> None:
    corpus.MODELS["minilm"](folder / "model.onnx")
    save_text(
        folder,
        "sentence-transformers/all-MiniLM-L6-v2",
        lambda ids: {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0},
    )


def resnet50(folder: Path) -> None:
    corpus.MODELS["resnet50"](folder / "model.onnx")
    save_images(folder)


WORKLOADS = {
    "minilm": minilm,
    "resnet50": resnet50,
    "smollm2": decoder("HuggingFaceTB/SmolLM2-135M-Instruct"),
    "distilgpt2": decoder("distilbert/distilgpt2"),
}


def build(workloads: dict[str, Callable[[Path], None]], root: Path, names: list[str]) -> None:
    for name in names or workloads:
        if not (root / name / "test").exists():
            (root / name).mkdir(parents=True, exist_ok=True)
            workloads[name](root / name)
        print(root / name)


if __name__ == "__main__":
    build(WORKLOADS, Path(sys.argv[1]), sys.argv[2:])
