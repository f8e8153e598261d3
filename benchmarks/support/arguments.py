"""Which of a script's benchmarks to run."""

import sys
from collections.abc import Callable


def named(*benchmarks: Callable[..., None]) -> list[Callable[..., None]]:
    """Those that the command line names, or all if it names none."""
    names = [each.__name__ for each in benchmarks]
    if unknown := [name for name in sys.argv[1:] if name not in names]:
        sys.exit(f"There is no benchmark named {unknown[0]!r}; choose from {', '.join(names)}.")
    return [each for each in benchmarks if each.__name__ in sys.argv[1:] or len(sys.argv) == 1]
