import json

import numpy as np
import pytest

import onnxchain as oc
from decoders import POSITIONS, decoder, prompts
from support import command, noise, parse, save

BOTH_FORMS = pytest.mark.parametrize("merged", [False, True], ids=["plain", "merged"])


@BOTH_FORMS
def test_a_decoder_agrees_with_its_float16_form_and_its_cache_is_one_line(merged):
    result = oc.compare(decoder(merged=merged), oc.ConvertToFp16(decoder(merged=merged)))
    assert result, result.reason
    assert (list(result.outputs), result.cache) == (["logits", "present_*"], ("present_key", "present_value"))
    assert not result.warnings
    assert all(feed["past_key"][1] == 0 for feed in result.feeds)


@BOTH_FORMS
def test_clamped_positions_fail(merged):
    assert oc.compare(decoder(merged=merged), decoder(merged=merged, positions="clamped")).verdict == "mismatch"


@BOTH_FORMS
def test_a_wrong_cache_shows_in_the_next_token(merged):
    result = oc.compare(decoder(merged=merged), decoder(merged=merged, stored="Neg"))
    assert "at token 1 after the prompt" in result.reason
    assert result.outputs["present_*"].verdict == "mismatch"


def test_a_merged_decoder_agrees_with_a_plain_one():
    assert oc.compare(decoder(), decoder(merged=True))
    assert oc.compare(decoder(merged=True), decoder())


def test_the_last_position_is_reached():
    places = noise(POSITIONS, 16, seed=1)
    places[-1] = 0
    assert oc.compare(decoder(), decoder(places=places)).verdict == "mismatch"


def test_generate_names_the_first_token_that_differs():
    inputs = oc.Inputs(feeds=prompts(3), generate=6)
    same = oc.compare(decoder(), decoder(), inputs=inputs).generation
    assert (same.tokens, same.same, same.first_difference) == (18, 18, None)
    first = oc.compare(decoder(), decoder(stored="Neg"), inputs=inputs).generation.first_difference
    assert first.token >= 1
    assert first.reference != first.candidate
    assert first.margin > 0


def test_generate_needs_a_decoder():
    model = parse("g (float[2] x) => (float[2] y) { y = Neg(x) }")
    with pytest.raises(oc.InputError, match="generate needs a decoder"):
        oc.compare(model, model, inputs=oc.Inputs(generate=2))


def test_a_named_cache_is_compared_by_value():
    result = oc.compare(decoder(), decoder(stored="Neg"), outputs=["present_*"])
    assert {name: output.verdict for name, output in result.outputs.items()} == {
        "present_key": "mismatch",
        "present_value": "pass",
    }


def test_the_states_of_an_encoder_are_not_empty():
    model = decoder(merged=True)
    cross = parse(
        """g (float[batch, source, 16] encoder_hidden_states, float[batch, source, 16] past_encoder_key)
        => (float[batch, source, 16] present_encoder_key) { present_encoder_key = Neg(encoder_hidden_states) }"""
    ).graph
    for field in "input", "output", "node":
        getattr(model.graph, field).extend(getattr(cross, field))
    assert all(feed["encoder_hidden_states"].size and not feed["past_key"].size for feed in oc.generate_feeds(model))


def test_the_perplexity_ratio_is_that_of_the_input_tokens():
    feeds, wrong = prompts(4), decoder(positions="clamped")

    def perplexity(model):
        losses = []
        for feed in oc.generate_feeds(model, feeds):
            with oc.OnnxrtRunner(model) as runner:
                logits = runner.infer(feed)["logits"][0, :-1].astype(float)
            losses += list(np.log(np.exp(logits).sum(-1)) - logits[np.arange(11), feed["input_ids"][0, 1:]])
        return np.exp(np.mean(losses))

    result = oc.compare(decoder(), wrong, inputs=feeds, tolerance={"perplexity_ratio": 1.02})
    assert result.outputs["logits"].perplexity_ratio == pytest.approx(perplexity(wrong) / perplexity(decoder()))


def test_verify_goldens_locate_and_auto_fp16_use_the_same_feeds(tmp_path):
    model, wrong = decoder(), decoder(stored="Neg")
    with pytest.raises(oc.MismatchError, match="after the prompt"):
        oc.verify(wrong, reference=model)
    assert oc.compare_golden(tmp_path, model, update=True)
    assert oc.compare_golden(tmp_path, oc.Simplify(model))
    assert "after the prompt" in oc.compare_golden(tmp_path, wrong).reason
    assert oc.locate(model, wrong).culprit.tensor == "present_key"
    assert oc.locate(model, decoder(positions="clamped")).culprit.op_type in ("Min", "Gather")
    assert oc.compare(model, oc.AutoFp16(model), candidate_runner="reference", inputs=oc.Inputs(seed=5))


def test_the_command_line_reports_the_generation(tmp_path):
    files = save(decoder(), tmp_path / "a.onnx"), save(decoder(stored="Neg"), tmp_path / "b.onnx")
    result = command("compare", *files, "--generate", 8, "--json", tmp_path / "r.json", "--html", tmp_path / "r.html")
    assert (result.exit_code, "with a margin of" in result.stdout) == (1, True)
    assert json.loads((tmp_path / "r.json").read_text())["checks"][0]["generation"]["first_difference"]["margin"] > 0
    assert "with a margin of" in (tmp_path / "r.html").read_text()


def accumulator(decay):
    text = """g (float[n, 8] x, float[n, 8] h) => (float[n, 8] y, float[n, 8] h_out)
        { d = Mul(h, k) h_out = Add(d, x) y = Neg(h_out) }"""
    return parse(text, k=np.float32(decay))


def test_state_shows_drift():
    def check(iterations):
        inputs = oc.Inputs(state={"h": "h_out"}, iterations=iterations)
        return oc.compare(accumulator(1), accumulator(1.00003), inputs=inputs)

    assert check(2)
    late = check(60)
    assert "in iteration" in late.reason
    assert late.drift[0] == 0 < late.drift[5] < late.drift[-1]


def test_real_feeds_without_the_state_are_one_stream():
    chunks = [{"x": noise(1, 8, seed=seed)} for seed in range(3)]
    inputs = oc.Inputs(feeds=chunks, state={"h": "h_out"})
    assert oc.compare(accumulator(1), accumulator(0.5), inputs=inputs).outputs["y"].feed == 1


@pytest.mark.parametrize(("state", "message"), [({"g": "h_out"}, "not an input"), ({"h": "h_ot"}, "mean 'h_out'")])
def test_a_wrong_state_name_is_refused(state, message):
    with pytest.raises(oc.InputError, match=message):
        oc.compare(accumulator(1), accumulator(1), inputs=oc.Inputs(state=state))
