import json

import numpy as np
import pytest

import onnxchain as oc
from decoders import decoder
from support import command, noise, parse, save

Image = pytest.importorskip("PIL.Image")
pytest.importorskip("tokenizers")
ENCODER = """g (int64[@] input_ids, int64[@] attention_mask) => (float[?, ?] y)
    { e = Gather(table, input_ids) m = Cast<to = 1>(attention_mask) y = Mul(e, m) }"""


@pytest.fixture
def text(tmp_path):
    model = {"type": "WordLevel", "vocab": {"?": 0, "a": 1, "b": 2, "ü": 3}, "unk_token": "?"}
    settings = {"version": "1.0", "added_tokens": [], "pre_tokenizer": {"type": "Whitespace"}, "model": model}
    (tmp_path / "tokenizer.json").write_text(json.dumps(settings))
    (tmp_path / "lines.txt").write_bytes("\ufeffa b ü a\r\n\r\nb b\r\n".encode())
    return {"file": tmp_path / "lines.txt", "tokenizer": tmp_path / "tokenizer.json"}


def tokens(shape, text, rows=4):
    feeds = oc.generate_feeds(parse(ENCODER.replace("@", shape), table=noise(rows)), oc.Inputs(text=text))
    return [(feed["input_ids"].tolist(), feed["attention_mask"].tolist()) for feed in feeds]


def test_each_line_is_a_feed(text):
    assert tokens("b, s", text | {"max_length": 3}) == [([[1, 2, 3]], [[1, 1, 1]]), ([[2, 2]], [[1, 1]])]


def test_a_fixed_shape_is_padded(text):
    assert tokens("2, 3", text) == [([[1, 2, 3], [2, 2, 0]], [[1, 1, 1], [1, 1, 0]])]


def test_another_models_tokenizer_or_encoding_is_refused(text):
    with pytest.raises(oc.InputError, match="knows only 3 tokens"):
        tokens("b, s", text, rows=3)
    text["file"].write_text("a b", encoding="utf-16")
    with pytest.raises(oc.InputError, match="not UTF-8"):
        tokens("b, s", text)


def test_a_decoder_takes_text_from_the_command_line(text, tmp_path):
    model = save(decoder(), tmp_path / "m.onnx")
    result = command("compare", model, model, "--text", text["file"], "--tokenizer", text["tokenizer"])
    assert (result.exit_code, "6 of 6 rows" in result.stdout) == (0, True)


@pytest.mark.parametrize(
    ("declared", "options", "shape", "pixel"),
    [
        ("float[b, 3, 8, 6]", {"mean": 0.5, "std": [0.5, 0.5, 0.25]}, (1, 3, 8, 6), [1, -1, -2]),
        ("float[b, 3, h, w]", {"size": 12}, (1, 3, 12, 12), [1, 0, 0]),
        ("uint8[2, 8, 8, 3]", {}, (2, 8, 8, 3), [255, 0, 0]),
    ],
)
def test_images_follow_the_models_input(declared, options, shape, pixel, tmp_path):
    for name in "a.png", "b.BMP":
        Image.new("RGB", (30, 20), "red").save(tmp_path / name)
    (tmp_path / "notes.txt").write_text("no image")
    model = parse(f"g ({declared} x) => ({declared} y) {{ y = Identity(x) }}")
    feeds = oc.generate_feeds(model, oc.Inputs(images={"files": tmp_path, **options}))
    assert (len(feeds), feeds[0]["x"].shape) == (2 // shape[0], shape)
    assert np.moveaxis(feeds[0]["x"], shape.index(3), -1)[0, 0, 0].tolist() == pixel


def test_a_damaged_image_is_named(tmp_path):
    (tmp_path / "a.jpg").write_text("no image")
    model = save(parse("g (float[1, 3, 8, 8] x) => (float[1, 3, 8, 8] y) { y = Neg(x) }"), tmp_path / "m.onnx")
    result = command("compare", model, model, "--images", tmp_path)
    assert (result.exit_code, "a.jpg" in result.stderr) == (2, True)
