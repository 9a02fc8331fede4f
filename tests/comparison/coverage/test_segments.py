import random

import pytest

from numerics.comparison.coverage.segments import count_segments
from numerics.runners.backends.survey import SurveyedOp


@pytest.mark.parametrize("seed", range(20))
def test_the_count_is_that_of_the_worst_path(seed):
    draw, steps, paths = random.Random(seed), [], {}
    for name in "abcdefghijkl":
        inputs = tuple(draw.sample(sorted(paths), min(len(paths), draw.randint(0, 2))))
        kind = draw.choice("CCP")
        steps.append(SurveyedOp(name, name, inputs, None, "refused" if kind == "P" else None))
        paths[name] = {path + kind for each in inputs for path in paths[each]} or {kind}
    runs = (len(path.replace("P", " ").split()) for each in paths.values() for path in each)
    assert count_segments(steps) == max(runs)
