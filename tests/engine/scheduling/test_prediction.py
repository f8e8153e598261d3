import pytest

from shoal.engine.scheduling.prediction import PredictionCursor, as_characters

TEXT = list(range(100, 300))


def misses(prediction, answer):
    cursor, count = PredictionCursor(as_characters(prediction)), 0
    for token in answer:
        count += token != cursor.expected
        cursor.advance(token)
    return count


@pytest.mark.parametrize(
    ("answer", "count"),
    [
        (TEXT, 0),
        ([1, 2, 3, *TEXT], 3),  # a lead-in
        ([*TEXT[:50], 1, 2, *TEXT[50:]], 2),  # an insertion
        ([*TEXT[:50], 1, *TEXT[51:]], 2),  # a replacement
        (TEXT[:50] + TEXT[60:], 1),  # a short deletion
        (TEXT[:50] + TEXT[150:], 2),  # a long one
        (TEXT[100:] + TEXT[:100], 4),  # a move
        ([*TEXT, 1, 2], 2),
    ],
)
def test_it_finds_its_place_after_an_edit(answer, count):
    assert misses(TEXT, answer) == count


def test_of_equal_lines_it_takes_the_next():
    lines = [[number, 1, 2, 3, 4, 5] for number in range(100, 110)]
    prediction = [token for line in lines for token in line]
    assert misses(prediction, [7 if token == 105 else token for token in prediction]) == 2
