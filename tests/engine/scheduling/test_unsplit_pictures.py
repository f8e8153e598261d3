"""No span ends inside a picture whose tokens see each other."""

import random

import pytest

from tests.support.scripted import Harness, expected

PICTURES = range(21, 321), range(323, 623), range(700, 705)  # longer than a budget, and than a window's usual lookahead


@pytest.mark.parametrize("seed", range(8))
def test_pictures_stay_whole_through_budgets_windows_preemption_and_cache_hits(seed):
    draw = random.Random(seed)
    window = draw.choice([None, (8, 160, 352), (40, 400, 352)])
    budget = draw.choice([7, 64, 256])
    harness = Harness(pages=400, depth=draw.choice([1, 3]), budget=budget, window=window)
    shared, cases = draw.choices(range(3), k=720), []
    for _ in range(6):
        prompt = shared[: draw.choice([10, 322, 720])]
        prompt += draw.choices(range(3), k=730 - len(prompt))
        handle = harness.add([prompt], 6, priority=draw.randrange(2), branches=(100,), unsplit=PICTURES)
        cases.append((prompt, handle.choices[0].sequence))
        for _ in range(draw.randrange(6)):
            harness.tick()
    harness.drain()
    assert all(list(sequence.tokens[730:]) == expected(prompt, 6) for prompt, sequence in cases)
    for spans in harness.executor.steps:
        assert sum(len(span.tokens) for span in spans) < len(spans) + budget + 300
        assert not any(span.start + len(span.tokens) in each[1:] for span in spans for each in PICTURES)
