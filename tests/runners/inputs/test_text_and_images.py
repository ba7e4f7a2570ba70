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


IMAGE_MODEL = "g (float[N, 3, 8, 8] x) => (float[N, 3, 8, 8] y) { y = Relu(x) }"


def pixels(model=None, **images):
    return [feed["x"][0] for feed in oc.generate_feeds(model or parse(IMAGE_MODEL), oc.Inputs(images=images))]


def test_two_stars_reach_every_depth(tmp_path):
    for path in (tmp_path / name for name in ["a.png", "cat/b.png", "dog/young/c.webp"]):
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (8, 8)).save(path)
    assert (len(pixels(files=tmp_path / "**" / "*.png")), len(pixels(files=tmp_path))) == (2, 3)


@pytest.mark.parametrize(("top", "dtype"), [(1, np.float32), (65535, np.uint16)])
def test_deep_images_are_scaled(top, dtype, tmp_path):
    values = np.linspace(0.1, 0.9, 64).reshape(8, 8)
    Image.fromarray((values * top).astype(dtype)).save(tmp_path / "scan.tif")
    np.testing.assert_allclose(pixels(files=tmp_path)[0][0], values, atol=0.004)


@pytest.mark.parametrize(
    ("options", "corner"),
    [
        ({}, [1, 0, 0]),
        ({"bgr": True}, [0, 0, 1]),
        ({"resize": "crop"}, [0, 1, 0]),
        ({"resize": "letterbox"}, [0.45] * 3),
    ],
)
def test_a_wide_image_is_brought_to_size(options, corner, tmp_path):
    image = Image.new("RGB", (160, 40), "red")
    image.paste("lime", (50, 0, 110, 40))
    image.save(tmp_path / "a.png")
    np.testing.assert_allclose(pixels(files=tmp_path, **options)[0][:, 0, 0], corner, atol=0.01)


def test_the_preprocessor_beside_the_model_is_the_default(tmp_path):
    Image.new("RGB", (8, 8), "red").save(tmp_path / "a.png")
    path = save(parse(IMAGE_MODEL), tmp_path / "m.onnx")
    settings = {"do_normalize": True, "image_mean": [0.5] * 3, "image_std": [0.25] * 3}
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(settings))
    assert pixels(path, files=tmp_path)[0][:, 0, 0].tolist() == [2, -2, -2]
    assert pixels(path, files=tmp_path, std=0.5)[0][:, 0, 0].tolist() == [2, 0, 0]


def test_a_changed_file_beside_the_model_runs_a_check_again(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Image.new("RGB", (8, 8), "red").save("a.png")
    save(parse(IMAGE_MODEL), "a.onnx")
    save(parse(IMAGE_MODEL.replace("Relu", "Abs")), "b.onnx")
    (tmp_path / "c.yaml").write_text(
        "{inputs: {images: {files: a.png}}, checks: [{reference: a.onnx, candidate: b.onnx}]}"
    )
    assert command("run", "c.yaml").exit_code == 0
    (tmp_path / "preprocessor_config.json").write_text('{"do_normalize": true, "image_mean": 0.5}')
    assert command("run", "c.yaml").exit_code == 1


def test_json_lines_hold_texts_and_chats(text, tmp_path):
    template = "{% for m in messages %}{{ bos_token }} {{ m.content }} {% endfor %}"
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"chat_template": template, "bos_token": "ü"}))
    lines = [{"text": "a b"}, {"messages": [{"role": "user", "content": "b"}, {"role": "assistant", "content": "a"}]}]
    text["file"] = tmp_path / "lines.jsonl"
    text["file"].write_text("\n".join(map(json.dumps, lines)))
    assert [ids for ids, _ in tokens("b, s", text)] == [[[1, 2]], [[3, 2, 3, 1]]]
    text["file"].write_text('{"sentence": "a"}')
    with pytest.raises(oc.InputError, match=r"lines\.jsonl:1 has neither"):
        tokens("b, s", text)


def test_a_cut_line_is_reported_with_the_tokenizer_beside_the_model(text, tmp_path):
    text["file"].write_text("a b\n" + "a " * 1200)
    path = save(parse(ENCODER.replace("@", "b, s"), table=noise(4)), tmp_path / "m.onnx")
    (warning,) = oc.compare(path, path, inputs={"text": {"file": text["file"]}}).warnings
    assert "cut 1 line to 512 tokens" in warning
    assert "lines.txt:2" in warning


@pytest.mark.parametrize(("hidden", "mask"), [("Sub(one, u)", 1), ("Identity(u)", 0)])
def test_the_graph_tells_which_way_round_a_mask_is(hidden, mask, text):
    model = parse(
        f"""g (int32[B, S] token_ids, int32[B, S] padding_mask) => (float[B, S, 4] y) {{
        e = Gather(table, token_ids) k = Transpose<perm = [0, 2, 1]>(e) s = MatMul(e, k) f = Cast<to = 1>(padding_mask)
        u = Unsqueeze(f, axes) h = {hidden} b = Mul(h, low) t = Add(s, b) p = Softmax(t) y = MatMul(p, e) }}""",
        table=noise(4, 4),
        axes=[1],
        one=np.float32(1),
        low=np.float32(-1e9),
    )
    feeds = oc.generate_feeds(model, oc.Inputs(text=text))
    assert [feed["padding_mask"].tolist() for feed in feeds] == [[[mask] * 4], [[mask] * 2]]


def test_an_open_size_comes_from_the_metadata(tmp_path):
    Image.new("RGB", (8, 8)).save(tmp_path / "a.png")
    model = parse(IMAGE_MODEL.replace("8, 8", "H, W"))
    model.metadata_props.add(key="imgsz", value="[32, 48]")
    assert pixels(model, files=tmp_path)[0].shape == (3, 32, 48)
