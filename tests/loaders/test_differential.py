from differential import patterns
from differential.steps import run


def test_random_graphs_keep_their_meaning():
    failures = []
    tally = run(range(250), failures.append)
    assert failures == []
    assert tally["Simplify", "passed"] > 230
    assert tally["ConvertOpset", "passed"] > 20 * tally["ConvertOpset", "refused"]
    assert tally["MakeBatchDynamic", "passed"] > 20


def test_seeds_that_once_failed():
    failures = []
    tally = run([5866, 6091, 6935, 7059, 11032, 3183, 3223], failures.append)
    assert failures == []
    assert tally["ConvertToFp16", "passed"] == 7


def test_random_attentions_fuse_or_are_left_alone():
    results = {seed: patterns.fusion_fault(seed) for seed in range(150)}
    assert {seed: fault for seed, (_, fault) in results.items() if fault} == {}
    assert 50 < sum(is_fused for is_fused, _ in results.values()) < 140


def test_rounding_explains_the_error_of_random_quantized_layers():
    assert {seed: fault for seed in range(60) if (fault := patterns.quantization_fault(seed))} == {}
