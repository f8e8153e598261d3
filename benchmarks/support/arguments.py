"""The command line of a script that holds several benchmarks."""

import argparse
from collections.abc import Callable


def selected(description: str, *benchmarks: Callable[..., None]) -> list[Callable[..., None]]:
    """The benchmarks that the command line names, in the order given here; all of them if it names none."""
    names = [each.__name__ for each in benchmarks]
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", choices=[*names, "all"], default="all")
    chosen = parser.parse_args().names
    return [each for each in benchmarks if chosen == "all" or {"all", each.__name__} & set(chosen)]


def numbers(text: str) -> list[int]:
    return [int(part) for part in text.split(",") if part]
