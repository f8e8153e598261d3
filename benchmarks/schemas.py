"""Counts the JSONSchemaBench schemas that Shoal takes, and checks each one's examples against its grammar.

    python -m benchmarks.schemas JSONSCHEMABENCH/maskbench/data --step 28 --limit 400
"""

import argparse
import json
import tempfile
from collections import Counter
from pathlib import Path

import shoal
from shoal.text.constraints.grammar import Constraint, GrammarCompiler
from tests.support.grammars import SIZE
from tests.support.models import END, write_tokenizer


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--step", type=int, default=1, help="take every so many files, in order of name")
    parser.add_argument("--limit", type=int, help="the most files to take")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        compiler = GrammarCompiler(shoal.Tokenizer.load(write_tokenizer(Path(scratch)))._vocabulary, SIZE)
    counts = Counter()
    for path in sorted(arguments.folder.glob("*.json"))[arguments.step - 1 :: arguments.step][: arguments.limit]:
        case = json.loads(path.read_text())
        try:
            matcher = compiler.compile(Constraint.from_schema(case["schema"], path.name))
        except shoal.ShoalError as error:
            print(error)
            counts["schemas refused"] += 1
            continue
        counts["schemas taken"] += 1
        for example in case.get("tests", []):
            tokens = [*json.dumps(example["data"], ensure_ascii=False).encode(), END]
            outcome = "accepted" if matcher.count_valid(tokens) == len(tokens) else "rejected"
            counts[f"{'valid' if example['valid'] else 'invalid'} examples {outcome}"] += 1
    print(*(f"{count} {name}" for name, count in sorted(counts.items())), sep="\n")


if __name__ == "__main__":
    main()
