import pytest

from shoal.engine.scheduling.draft_model import Acceptance
from shoal.engine.scheduling.drafts import DraftPrice, least_chance
from shoal.engine.scheduling.pacing import Pacer
from tests.support.scoring import load

STEPS = [0.035, 0.040, 0.051, 0.063]  # seconds, by the number of drafts


def test_each_size_of_step_is_learnt_and_follows_the_load(tiny):
    pacer = Pacer(load(tiny), 1)
    for slowdown in (1, 3):
        for drafts in [0, 2, 1, 3] * 40:
            pacer.observe(STEPS[drafts] * slowdown, 1, spans=1, tokens=1 + drafts, drafted=True)
        pacer.observe(9.0, 3, spans=1, tokens=3)  # a prompt
        added = [pacer.verifying_seconds(1, drafts) / slowdown for drafts in range(4)]
        assert added == pytest.approx([each - STEPS[0] for each in STEPS], abs=0.001)


def test_a_size_that_stalled_once_gets_another_try(tiny):
    pacer = Pacer(load(tiny), 1)
    pacer.observe(0.035, 1, spans=1, tokens=1)
    pacer.observe(1.0, 2, spans=1, tokens=2, drafted=True)
    assert pacer.verifying_seconds(1, 1) > 0.02
    for _ in range(300):
        pacer.observe(0.035, 1, spans=1, tokens=1)
    assert pacer.verifying_seconds(1, 1) < 0.001


def test_one_sequence_drafts_from_its_first_step_and_a_full_batch_never(tiny):
    pacer = Pacer(load(tiny), 1e-4)  # so that its first guess is slow
    pacer.observe(0.27, 100, spans=1, tokens=100)
    assert pacer.draft_threshold(1) < 0.15 and pacer.decode_seconds(1) == pytest.approx(0.019, abs=0.002)
    pacer.observe(0.056, 16, spans=1, tokens=16, drafted=True)
    assert pacer.draft_threshold(1) < 0.15
    for decodes, seconds in ((1, 0.019), (4, 0.023), (16, 0.056)):
        pacer.observe(seconds, decodes, spans=decodes, tokens=decodes)
    assert pacer.decode_seconds(1) == 0.019
    assert pacer.draft_threshold(1) < 0.15 < pacer.draft_threshold(4) < 0.6 and pacer.draft_threshold(16) > 0.9


@pytest.mark.parametrize(("chances", "verified"), [([0.9, 0.8, 0.7], 3), ([0.9, 0.2, 0.1], 1), ([0.1], 0), ([], 0)])
def test_only_drafts_that_pay_are_verified(chances, verified):
    least = least_chance(chances, STEPS[0], DraftPrice(0.5, STEPS[0], lambda drafts: STEPS[drafts] - STEPS[0], 1))
    assert sum(chance >= least for chance in chances) == verified


def test_a_drafter_that_is_always_wrong_is_worth_nothing():
    acceptance = Acceptance()
    assert acceptance.expected_gain(0.035, 0.005) > 0.01
    for _ in range(300):
        acceptance.observe(0.95, accepted=False)
    assert acceptance.chance(0.95) < 0.01 and acceptance.expected_gain(0.035, 0.005) < 0.001
