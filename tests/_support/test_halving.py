import random

import pytest

from numerics._support.halving import failing_items


@pytest.mark.parametrize("seed", range(20))
def test_it_finds_just_the_items_that_matter_in_few_trials(seed):
    rng, tried = random.Random(seed), []
    guilty = sorted(rng.sample(range(256), rng.randrange(4)))

    def clears(group):
        tried.append(group)
        return not set(group) & set(guilty)

    assert list(failing_items(range(256), clears)) == guilty
    assert len(tried) <= 1 + 16 * len(guilty)


def test_of_two_items_that_stand_in_for_each_other_one_is_kept():
    kept = set(range(8))

    def drops(group):
        if works := bool((kept - set(group)) & {2, 6}):
            kept.difference_update(group)
        return works

    assert list(failing_items(range(8), drops)) == [*kept] == [6]
