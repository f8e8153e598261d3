"""A list of any length, as requests of a bounded size."""

from collections.abc import Callable
from typing import TypeVar

from shoal._errors import RequestError

Item = TypeVar("Item")
Answer = TypeVar("Answer")

_SIZE = 1024  # many batches' worth, so the last and partly filled one costs little


def in_slices(answer: Callable[[list[Item]], list[Answer]], items: list[Item]) -> list[Answer]:
    answers: list[Answer] = []
    for start in range(0, len(items), _SIZE):
        try:
            answers += answer(items[start : start + _SIZE])
        except RequestError as error:
            if not start:
                raise
            raise RequestError(f"counting from item {start:,}: {error}", error.setting) from None
    return answers
