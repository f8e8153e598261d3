"""Which of a script's benchmarks to run."""

import sys
from collections.abc import Callable


def named(*benchmarks: Callable[..., None]) -> list[Callable[..., None]]:
    """Those that the command line names, or all if it names none."""
    return [each for each in benchmarks if each.__name__ in sys.argv[1:] or len(sys.argv) == 1]
