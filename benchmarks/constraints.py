"""What a grammar's mask costs, and how many of JSONSchemaBench's schemas Shoal takes.

python -m benchmarks.constraints masks LLAMA_CPP
python -m benchmarks.constraints schemas JSONSCHEMABENCH/maskbench/data
"""

import json
import statistics
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import shoal
from shoal.text.constraints.constraint import Constraint
from shoal.text.constraints.matcher import GrammarCompiler
from tests.support.chats.grammars import SIZE, count_valid
from tests.support.models import END, write_tokenizer


def masks(source):
    vocabulary = shoal.Tokenizer.load(source / "models/ggml-vocab-llama-bpe.gguf")._vocabulary
    compiler = GrammarCompiler(vocabulary, vocabulary.size)
    words = "The quick brown fox jumps over a lazy dog"
    cases = {
        "json.gbnf": json.dumps({"name": words, "tags": ["a b c", 1.5, {"x": None}]}),
        "c.gbnf": f"int main(){{// {words}\nint x = 3+foo(2);return x;}}",
        r'root ::= [^\n]+ "!"': f"{words}!",
        r'root ::= [^\n]+ "!" | "(" root ")"': f"({words}!)",
    }
    for name, text in cases.items():
        grammar = (source / "grammars" / name).read_text() if name.endswith(".gbnf") else name
        matcher, seconds = compiler.compile(Constraint.from_gbnf(grammar, name)), []
        for token in vocabulary.encode(text, add_special=False):
            began = time.process_time()
            matcher.compute_mask()
            seconds.append(time.process_time() - began)
            matcher.accept(token)
        print(f"{statistics.mean(seconds) * 1e3:.2f} ms a token: {name}")


def schemas(folder):
    """400 of them, spread evenly, each with its valid and invalid examples."""
    with tempfile.TemporaryDirectory() as scratch:
        compiler = GrammarCompiler(shoal.Tokenizer.load(write_tokenizer(Path(scratch)))._vocabulary, SIZE)
    counts = Counter()
    for path in sorted(folder.glob("*.json"))[27::28][:400]:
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
            outcome = "accepted" if count_valid(matcher, tokens) == len(tokens) else "rejected"
            counts[f"{'valid' if example['valid'] else 'invalid'} examples {outcome}"] += 1
    print(*(f"{count} {name}" for name, count in sorted(counts.items())), sep="\n")


if __name__ == "__main__":
    {"masks": masks, "schemas": schemas}[sys.argv[1]](Path(sys.argv[2]))
