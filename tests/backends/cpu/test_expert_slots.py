import numpy as np

from shoal.backends.cpu.streaming.slots import ExpertSlots

NONE = np.zeros(0, np.intp)


def hit_share(slots, steps):
    """Of the experts that the steps choose. A step has each layer's counts."""
    hits = chosen = 0
    for step in steps:
        for layer, choices in enumerate(step):
            slots.observe(layer, choices, choices.sum() / 4)
            missing = np.flatnonzero((choices > 0) & (slots.slot_of[layer] < 0))
            chosen += np.count_nonzero(choices)
            hits += np.count_nonzero(choices) - len(missing)
            for expert in missing:
                slots.admit(layer, [expert], NONE)
    return hits / chosen


def test_steps_that_sweep_every_expert_still_hit_and_leave_the_commonest_in_memory():
    rng, chances = np.random.default_rng(0), np.arange(1, 33) ** 2 / 11440
    slots = ExpertSlots(layers=4, experts=32, active=4, slots=41)
    assert hit_share(slots, rng.multinomial(8000, chances, (20, 4)) + 1.0) > 0.29
    assert (slots.slot_of[:, -8:] >= 0).all()
    assert hit_share(slots, rng.multinomial(4, chances, (200, 4)) * 1.0) > 0.55


def test_a_spared_expert_keeps_its_slot_and_no_slot_has_two_experts():
    rng, slots = np.random.default_rng(0), ExpertSlots(layers=2, experts=16, active=2, slots=6)
    for step in range(300):
        layer = rng.integers(2)
        slots.observe(layer, rng.integers(0, 3, 16) * 1.0, 8)
        spared, missing = (np.flatnonzero(each) for each in (slots.slot_of[layer] >= 0, slots.slot_of[layer] < 0))
        spared, before = spared[:3], slots.slot_of[layer, spared[:3]]
        slots.admit(layer, rng.choice(missing, 3, replace=False).tolist(), spared)
        held = slots.slot_of[slots.slot_of >= 0]
        assert (slots.slot_of[layer, spared] == before).all() and len(set(held)) == len(held)
        if step % 50 == 0:
            slots.clear()
