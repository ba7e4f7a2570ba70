import json

import numpy as np
import pytest
from onnx import numpy_helper

import onnxchain as oc
from support import command, noise, parse, save


@pytest.fixture
def clip(tmp_path):
    """One second of a stereo tone at 440 Hz."""
    tone = np.sin(2 * np.pi * 440 * np.arange(44100) / 44100)
    pytest.importorskip("soundfile").write(tmp_path / "tone.flac", np.stack([0.8 * tone, 0.2 * tone], 1), 44100)
    return tmp_path / "tone.flac"


def feeds(inputs, **audio):
    return list(oc.generate_feeds(parse(f"g ({inputs}) => (float[?, ?] y) {{ y = Relu(x) }}"), oc.Inputs(audio=audio)))


def test_a_waveform_is_mixed_and_resampled(clip):
    (feed,) = feeds("float[b, n] x, int64 sr", files=clip.parent, rate=8000)
    assert (feed["x"].shape, feed["sr"], np.abs(np.fft.rfft(feed["x"])).argmax()) == ((1, 8000), 8000, 440)
    assert feed["x"].max() == pytest.approx(0.5, abs=0.02)


def test_a_recording_is_split_for_a_fixed_length(clip):
    assert [feed["x"].shape for feed in feeds("float[1, 6000] x", files=clip)] == [(1, 6000)] * 3


def test_the_preprocessor_makes_features(clip, tmp_path):
    pytest.importorskip("transformers")
    path = save(parse("g (float[b, 80, 3000] x) => (float[b, 80, 3000] y) { y = Abs(x) }"), tmp_path / "m.onnx")
    assert "takes a waveform" in command("compare", path, path, "--audio", clip).stderr
    (tmp_path / "preprocessor_config.json").write_text(
        json.dumps({"feature_extractor_type": "WhisperFeatureExtractor"})
    )
    (feed,) = oc.generate_feeds(path, oc.Inputs(audio={"files": clip}))
    assert feed["x"][0, :, 50].argmax() == 11


def test_the_config_may_name_the_preprocessor(clip, tmp_path):
    pytest.importorskip("transformers")
    path = save(parse("g (float[b, n] x) => (float[b, n] y) { y = Abs(x) }"), tmp_path / "m.onnx")
    (tmp_path / "preprocessor_config.json").write_text('{"do_normalize": true}')
    (tmp_path / "config.json").write_text('{"model_type": "wav2vec2"}')
    (feed,) = oc.generate_feeds(path, oc.Inputs(audio={"files": clip}))
    assert feed["x"].std() == pytest.approx(1, abs=0.01)


def test_a_damaged_recording_is_named(clip):
    clip.write_bytes(b"fLaC")
    with pytest.raises(oc.InputError, match=r"cannot read the audio .*tone\.flac"):
        feeds("float[b, n] x", files=clip)


def test_onnx_test_data_goes_by_position(tmp_path):
    for number in range(2):
        (folder := tmp_path / f"test_data_set_{number}").mkdir()
        for position in range(2):
            value = numpy_helper.from_array(noise(3, seed=2 * number + position))
            (folder / f"input_{position}.pb").write_bytes(value.SerializeToString())
    model = parse("g (float[3] b, float[3] a) => (float[3] y) { y = Sub(b, a) }")
    _, second = oc.generate_feeds(model, oc.Inputs(files=tmp_path))
    np.testing.assert_array_equal([second["b"], second["a"]], [noise(3, seed=2), noise(3, seed=3)])
