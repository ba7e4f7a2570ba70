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
    tally = run([5866, 6091, 6935, 7059, 11032], failures.append)
    assert failures == []
    assert tally["ConvertToFp16", "passed"] == 5
