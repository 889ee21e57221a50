"""The choice among the mixes that a search for types has run."""

import numpy as np

from ggufpress.calibrate.search import first_unless_beaten

USUAL = np.random.default_rng(0).exponential(0.02, 1024)


def test_a_mix_that_is_better_on_most_tokens_replaces_the_prediction():
    assert (
        first_unless_beaten({"chosen": USUAL, "standard": 0.9 * USUAL, "uniform": 0.8 * USUAL}) == "uniform"
    )


def test_one_token_does_not_overrule_the_prediction():
    unlucky = 0.8 * USUAL
    unlucky[7] = 9
    assert unlucky.mean() > USUAL.mean()
    assert first_unless_beaten({"chosen": unlucky, "uniform": USUAL}) == "chosen"
