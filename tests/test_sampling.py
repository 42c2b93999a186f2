import itertools

from tests.sampling import sample


def test_a_sample_is_small_and_holds_every_value_of_every_option():
    cases = [set(case) for case in itertools.product("abcde", range(4), [None, "causal"])]
    kept = sample(cases, seed="a test")
    assert len(kept) == 5 and kept == sample(cases, seed="a test")
    assert set().union(*(cases[at] for at in kept)) == set().union(*cases)
