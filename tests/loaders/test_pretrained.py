"""Small models of transformers with random weights, from their folders to their consumers: `make test-pretrained`."""

import json
import shutil
import subprocess
from collections import Counter

import numpy as np
import onnx
import pytest

import onnxchain as oc
from support import command

pytestmark = pytest.mark.pretrained
WORDS = ["<pad>", "<s>", "</s>", *(f"w{number}" for number in range(61))]
TOKENS = {"vocab_size": len(WORDS), "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
LLAMA = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
LLAMA |= {"num_key_value_heads": 2, "head_dim": 16, "max_position_embeddings": 96, "initializer_range": 0.2}
PAIR = {"d_model": 32, "decoder_start_token_id": 1, "init_std": 0.3}
for _part in "encoder", "decoder":
    PAIR |= {f"{_part}_layers": 1, f"{_part}_attention_heads": 2, f"{_part}_ffn_dim": 32}
T5 = {"d_model": 32, "d_kv": 16, "d_ff": 32, "num_layers": 1, "num_heads": 2, "decoder_start_token_id": 0}
SPEECH = {"max_target_positions": 24, "begin_suppress_tokens": None}
FAMILIES = {
    "llama": ("LlamaForCausalLM", LLAMA),
    "mistral": ("MistralForCausalLM", LLAMA | {"sliding_window": 20, "num_hidden_layers": 1, "num_key_value_heads": 1}),
    "qwen2": ("Qwen2ForCausalLM", LLAMA | {"num_hidden_layers": 1}),
    "qwen3": ("Qwen3ForCausalLM", LLAMA | {"num_hidden_layers": 1}),
    "gpt2": ("GPT2LMHeadModel", {"n_embd": 32, "n_layer": 1, "n_head": 2, "n_positions": 96, "initializer_range": 0.2}),
    "bert": ("BertModel", {key: LLAMA[key] for key in list(LLAMA)[:4]} | {"num_hidden_layers": 1}),
    "t5": ("T5ForConditionalGeneration", T5),
    "bart": ("BartForConditionalGeneration", PAIR | {"max_position_embeddings": 96}),
    "whisper": ("WhisperForConditionalGeneration", PAIR | SPEECH),
}


def save_checkpoint(folder, kind, sizes):
    import tokenizers
    import torch
    import transformers

    torch.manual_seed(0)
    kind = getattr(transformers, kind)
    module = kind(kind.config_class(**TOKENS, **sizes))
    for name, parameter in module.named_parameters():
        if name.endswith("bias"):
            torch.nn.init.normal_(parameter, std=0.1)
    if module.can_generate():
        module.generation_config.max_length = 16
    module.to(torch.bfloat16).save_pretrained(folder)
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({w: n for n, w in enumerate(WORDS)}, "<pad>"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer.save(str(folder / "tokenizer.json"))
    if "Whisper" in kind.__name__:
        transformers.WhisperFeatureExtractor().save_pretrained(folder)
    return module.float().eval()


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    """A function that returns a family's checkpoint, its exported folder and its module. Each is made once."""
    made = {}

    def export(family):
        if family not in made:
            root = tmp_path_factory.mktemp(family)
            module = save_checkpoint(root / "weights", *FAMILIES[family])
            result = command("apply", root / "weights", f"{root}/onnx/", "Simplify")
            assert result.exit_code == 0, result.output
            made[family] = root / "weights", root / "onnx", module
        return made[family]

    return export


@pytest.fixture
def text(tmp_path):
    rng = np.random.default_rng(0)
    lines = (" ".join(rng.choice(WORDS[3:], length)) for length in (5, 9, 3, 12, 7, 6))
    (tmp_path / "lines.txt").write_text("\n".join(lines))
    return tmp_path / "lines.txt"


@pytest.mark.parametrize("family", FAMILIES)
def test_an_export_agrees_with_its_module(exported, family):
    weights, folder, _ = exported(family)
    result = oc.compare(weights, folder)
    assert result, result.reason
    for path in folder.glob("onnx/*.onnx"):
        onnx.checker.check_model(path, full_check=True)


@pytest.mark.parametrize("family", ["llama", "mistral", "qwen2", "qwen3", "gpt2"])
def test_a_fused_decoder_runs_in_genai_on_a_shared_cache(exported, family, tmp_path):
    weights, folder, _ = exported(family)
    result = command("apply", folder, f"{tmp_path}/", "Fuse: genai")
    assert "no left padding" in result.output
    nodes = onnx.load(tmp_path / "onnx" / "model.onnx").graph.node
    assert {"Softmax", "MultiHeadAttention", "RotaryEmbedding", "Cos"}.isdisjoint(Counter(n.op_type for n in nodes))
    attention = next(node for node in nodes if node.op_type == "GroupQueryAttention")
    assert (attention.input[1] == "") == (family != "qwen3")
    assert json.loads((tmp_path / "genai_config.json").read_text())["search"]["past_present_share_buffer"]
    result = oc.compare(weights, tmp_path, candidate_runner="genai")
    assert result, result.reason


def test_genai_generates_the_modules_tokens(exported):
    import onnxruntime_genai as genai
    import torch

    _, folder, module = exported("llama")
    model = genai.Model(str(folder))
    options = genai.GeneratorParams(model)
    options.set_search_options(max_length=16)
    generator = genai.Generator(model, options)
    generator.append_tokens(np.int32([5, 9, 4]))
    while not generator.is_done():
        generator.generate_next_token()
    assert generator.get_sequence(0).tolist() == module.generate(torch.tensor([[5, 9, 4]]), max_length=16)[0].tolist()


def test_the_genai_runner_uses_the_folders_own_config(exported, tmp_path):
    folder = exported("llama")[1]
    command("apply", folder, f"{tmp_path}/", "Simplify")
    settings = json.loads((tmp_path / "genai_config.json").read_text())
    settings["model"]["decoder"]["inputs"]["position_ids"] = "places"
    (tmp_path / "genai_config.json").write_text(json.dumps(settings))
    assert command("compare", folder, f"{folder}@genai").exit_code == 0
    assert command("compare", folder, f"{tmp_path}@genai").exit_code == 3


_GENERATE = """
const library = require("@huggingface/transformers");
const [folder, kind] = process.argv.slice(1);
const row = (values) => new library.Tensor("int64", BigInt64Array.from(values, BigInt), [1, values.length]);
library.env.allowRemoteModels = false;
library[kind].from_pretrained(folder, {dtype: "fp32", device: "cpu"})
  .then((model) => model.generate({input_ids: row([5, 9, 4]), attention_mask: row([1, 1, 1]), max_new_tokens: 8}))
  .then((tokens) => console.log(JSON.stringify(Array.from(tokens.data, Number))));
"""


@pytest.mark.parametrize(("family", "kind"), [("llama", "AutoModelForCausalLM"), ("t5", "AutoModelForSeq2SeqLM")])
@pytest.mark.parametrize("step", ["Simplify", "Fuse: web"])
def test_transformers_js_generates_the_modules_tokens(exported, family, kind, step, tmp_path):
    import torch

    _, folder, module = exported(family)
    assert command("apply", folder, f"{tmp_path}/", step).exit_code == 0
    result = subprocess.run(["node", "-e", _GENERATE, tmp_path, kind], capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr[-2000:]
    assert json.loads(result.stdout) == module.generate(torch.tensor([[5, 9, 4]]), max_new_tokens=8)[0].tolist()


@pytest.mark.parametrize("family", ["t5", "bart"])
def test_a_wrong_cross_attention_fails_and_the_texts_are_shown(exported, family, text, tmp_path):
    weights, folder, _ = exported(family)
    options = "--text", text, "--tolerance", "{wer: 0.01, same_text: 1}"
    assert command("compare", weights, folder, *options).exit_code == 0
    command("apply", folder, f"{tmp_path}/bad/", "Simplify")
    path = tmp_path / "bad" / "onnx" / "encoder_model.onnx"
    model = onnx.load(path)
    last = next(node for node in model.graph.node if model.graph.output[0].name in node.output)
    model.graph.node.append(onnx.helper.make_node("Neg", ["right"], [last.output[0]]))
    last.output[0] = "right"
    onnx.save(model, path)
    assert command("compare", weights, tmp_path / "bad", "--text", text).exit_code == 1
    if family == "bart":
        result = command("compare", weights, tmp_path / "bad", *options)
        assert (result.exit_code, "word error rate" in result.output, "'w" in result.output) == (1, True, True)


def test_speech_is_judged_from_audio_files(exported, tmp_path):
    import soundfile

    weights, folder, _ = exported("whisper")
    for number in range(2):
        soundfile.write(tmp_path / f"{number}.wav", np.sin(np.arange(22050) * (number + 1) / 20) / 2, 22050)
    result = command("compare", weights, folder, "--audio", tmp_path)
    assert (result.exit_code, "word error rate 0 " in result.output) == (0, True), result.output


@pytest.mark.parametrize("step", ["QuantizeWeights: {bits: 8}", "QuantizeDynamic", "ConvertToFp16", "QuantizeStatic"])
def test_a_step_applies_to_both_parts(exported, step, text, tmp_path):
    folder = exported("bart")[1]
    result = command("apply", folder, f"{tmp_path}/out/", step, "--text", text, "--tolerance", "{kl: 0.3}")
    assert result.exit_code == 0, result.output
    for name in "encoder_model.onnx", "decoder_model_merged.onnx":
        types = {tensor.data_type for tensor in onnx.load(tmp_path / "out" / "onnx" / name).graph.initializer}
        assert types & {onnx.TensorProto.UINT8, onnx.TensorProto.INT8, onnx.TensorProto.FLOAT16}


def test_a_model_that_cannot_be_exported_gets_one_line(tmp_path):
    save_checkpoint(tmp_path, "Lfm2ForCausalLM", LLAMA | {"layer_types": ["conv", "full_attention"]})
    result = command("apply", tmp_path, f"{tmp_path}/out/", "Simplify")
    errors = [line for line in result.stderr.splitlines() if not line.startswith("[")]
    assert (result.exit_code != 0, len(errors), "its cache has a" in errors[0]) == (True, 1, True), result.output
    assert not (tmp_path / "out").exists()


def test_a_vocabulary_serves_as_the_tokenizer(exported, text, tmp_path):
    shutil.copytree(exported("bert")[1], tmp_path / "old")
    (tmp_path / "old" / "tokenizer.json").unlink()
    (tmp_path / "old" / "vocab.txt").write_text("\n".join(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS[5:]]))
    result = command("apply", tmp_path / "old", f"{tmp_path}/new/", "Simplify", "--text", text)
    assert result.exit_code == 0, result.output
    assert "w60" in json.loads((tmp_path / "new" / "tokenizer.json").read_text())["model"]["vocab"]
