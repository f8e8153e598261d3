import random
import tracemalloc
from array import array
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from shoal.engine.scheduling import history
from shoal.engine.scheduling.fairness import Sender
from shoal.engine.scheduling.history import AnswerHistory, AnswerIndex
from shoal.engine.scheduling.sequence import Sequence, SequenceGroup

TOKENS = st.lists(st.sampled_from([1, 2, 0xD800, 200_000]), min_size=1, max_size=30)


def index_of(*answers):
    index = AnswerIndex()
    for answer in answers:
        index.add(array("i", [9]), array("i", answer))
    return index


def group(key, salt=b""):
    return SequenceGroup(sender=Sender(key), salt=salt)


def ended(group, answer):
    sequence = Sequence(group, array("i", [9]))
    sequence.extend(answer)
    return sequence


def recalls(answers, group, answer):
    index = answers.index_for(group)
    found = index and index.recall(array("i", answer[:-1]))
    return bool(found) and (found.token, found.length) == (answer[-1], 16)


@given(st.lists(TOKENS, min_size=1, max_size=4), TOKENS)
def test_it_recalls_the_commonest_token_after_the_longest_match(answers, tokens):
    followers = {}
    for text in ([9, *answer] for answer in answers):
        for end in range(1, len(text)):
            for length in range(1, min(end, len(tokens), 16) + 1):
                if text[end - length : end] == tokens[-length:]:
                    followers.setdefault(length, Counter())[text[end]] += 1
    found = index_of(*answers).recall(array("i", tokens))
    assert (found.length if found else 0) == max(followers, default=0)
    if found:
        counts = followers[found.length]
        assert found.token in counts
        assert counts.total() > 8 or (counts[found.token], counts.total()) == (max(counts.values()), found.matches)


def test_it_goes_on_past_one_changed_token():
    index = index_of([1, 2, 3, 4, 5, 6, 7, 8])
    assert index.recall_past_change(array("i", [1, 2, 3, 4, 50]), 0) == 6
    assert index.recall_past_change(array("i", [1, 2, 3, 4, 50, 6]), 1) == 7
    assert index.recall_past_change(array("i", [1, 2, 3, 4, 50, 7]), 1) is None
    assert index.recall_past_change(array("i", [5, 6, 7, 50]), 0) is None


@pytest.mark.parametrize(("keys", "salts", "limit"), [(1, 1, 2048), (1, 10_000, 2048), (10_000, 1, 8192)])
def test_memory_is_bounded_and_the_oldest_answers_go(monkeypatch, keys, salts, limit):
    monkeypatch.setattr(history, "KEY_TOKENS", 2048)
    monkeypatch.setattr(history, "TOTAL_TOKENS", 8192)
    rng, answers = random.Random(0), AnswerHistory()
    sequences = [
        ended(group(str(n % keys), b"%032d" % (n % salts)), rng.choices(range(200_000), k=40)) for n in range(600)
    ]
    tracemalloc.start()
    for sequence in sequences:
        answers.add(sequence)
    held = tracemalloc.take_snapshot().filter_traces([tracemalloc.Filter(True, history.__file__)])
    tracemalloc.stop()
    assert limit < sum(trace.size for trace in held.traces) < 9 * limit
    first, *_, last = (recalls(answers, each.group, each.tokens) for each in sequences)
    assert last and not first


def test_a_busy_key_does_not_push_out_a_quiet_one(monkeypatch):
    monkeypatch.setattr(history, "TOTAL_TOKENS", 2048)
    answers, quiet = AnswerHistory(), list(range(100, 140))
    answers.add(ended(group("quiet"), quiet))
    for n in range(200):
        answers.add(ended(group(f"busy {n % 3}"), list(range(n, n + 40))))
    assert recalls(answers, group("quiet"), quiet)
