"""Asks llama.cpp which random strings fit a GBNF grammar. From the repository's root, with the bench extra:

python -m tests.expected.make_grammars                     # writes grammars.json, for the tests
python -m tests.expected.make_grammars LLAMA_CPP/grammars  # compares Shoal with it on each file in a folder
python -m tests.expected.make_grammars 2000                # and on so many random grammars
"""

import json
import random
import sys
import tempfile
from pathlib import Path

import llama_cpp

import shoal
from shoal.text.constraints.constraint import Constraint
from shoal.text.constraints.matcher import GrammarCompiler
from tests.support.chats.grammars import GRAMMARS, SIZE, allowed, random_grammar, verdict, walk
from tests.support.models import END, write_folder, write_gguf

ALPHABET = 'abcxyz01 \n\t!"\\-,.()[]{}*/é\u00e8ü\u0085あ一😀'
_SILENT = llama_cpp.llama_log_callback(lambda *_: None)


class LlamaMatcher:
    """llama.cpp's grammar sampler, with the methods of Shoal's `Matcher` that `walk` and `verdict` call."""

    def __init__(self, sampler):
        self._sampler = sampler

    def __del__(self):
        llama_cpp.llama_sampler_free(self._sampler)

    def copy(self):
        return LlamaMatcher(llama_cpp.llama_sampler_clone(self._sampler))

    def accept(self, token):
        llama_cpp.llama_sampler_accept(self._sampler, token)

    def masks(self, drafts):
        data = (llama_cpp.llama_token_data * SIZE)(*((token, 0, 0) for token in range(SIZE)))
        llama_cpp.llama_sampler_apply(self._sampler, llama_cpp.llama_token_data_array(data, SIZE, -1, False))
        return [sum(1 << each.id for each in data if each.logit == 0).to_bytes(SIZE // 8 + 1, "little")]


def llama_verdict(matcher, text):
    """`verdict`, where only a character's last byte can be ruled out while a negated class is open.

    llama.cpp masks a token that holds part of a character if the class leaves out any character that starts so. Under
    [^\\x85] it takes "²" as one token, but not as two, though the string is in the language.
    """
    found = verdict(matcher, text)
    if not isinstance(found, int) or text[found].isascii():
        return found
    after = matcher.copy()
    for byte in text[:found].encode():
        after.accept(byte)
    *first, last = text[found].encode()
    if 0xF1 not in allowed(after):  # starts unassigned characters, which only a negated class or a dot takes
        return found
    for byte in first:
        after.accept(byte)
    if last not in allowed(after):
        return found
    after.accept(last)
    rest = llama_verdict(after, text[found + 1 :])
    return found + 1 + rest if isinstance(rest, int) else rest


def strings(rng, matchers, count, longest):
    """Strings that each matcher leads to, half of them with a character changed."""
    found = set()
    for number in range(count):
        text = walk(matchers[number % len(matchers)], rng, steps=rng.choice([4, 20, longest])).decode(errors="ignore")
        if rng.random() < 0.5:
            at = rng.randint(0, len(text))
            text = text[:at] + rng.choice(["", *ALPHABET, *text]) + text[at + rng.randint(0, 1) :]
        found.add(text)
    return sorted(found)


def main(what=None):
    llama_cpp.llama_log_set(_SILENT, None)
    with tempfile.TemporaryDirectory() as scratch:
        folder, path = write_folder(Path(scratch, "tiny")), Path(scratch, "tiny.gguf")
        write_gguf(path, folder)
        compiler = GrammarCompiler(shoal.Tokenizer.load(folder)._vocabulary, SIZE)
        params = llama_cpp.llama_model_default_params()
        params.vocab_only = True
        vocabulary = llama_cpp.llama_model_get_vocab(llama_cpp.llama_model_load_from_file(bytes(path), params))
    assert llama_cpp.llama_vocab_is_eog(vocabulary, END)
    rng, longest = random.Random(0), 80
    if what is None:
        grammars, count = dict(enumerate([*GRAMMARS, *(random_grammar(rng) for _ in range(60))])), 24
    elif what.isdigit():
        longest = 10  # llama.cpp keeps a stack for each parse, and random grammars are very ambiguous
        grammars, count = {number: random_grammar(rng) for number in range(int(what))}, 16
    else:
        grammars, count = {each.name: each.read_text() for each in sorted(Path(what).glob("*.gbnf"))}, 600
    records, compared, differences = [], 0, 0
    for name, grammar in grammars.items():
        sampler = llama_cpp.llama_sampler_init_grammar(vocabulary, grammar.encode(), b"root")
        if not sampler:
            assert grammar not in GRAMMARS, grammar
            continue
        theirs, ours = LlamaMatcher(sampler), compiler.compile(Constraint.from_gbnf(grammar, "grammar"))
        verdicts = {text: llama_verdict(theirs, text) for text in strings(rng, [theirs, ours], count, longest)}
        wrong = [text for text, expected in verdicts.items() if verdict(ours, text) != expected]
        compared, differences = compared + len(verdicts), differences + len(wrong)
        records.append({"grammar": grammar, "verdicts": verdicts})
        if wrong or isinstance(name, str):
            accepted = sum(each == "accepted" for each in verdicts.values())
            print(f"{name}: {len(verdicts)} strings, {accepted} accepted, {len(wrong)} differ", wrong[:3], flush=True)
    print(f"{len(records)} grammars, {compared} strings, {differences} differ")
    if what is None:
        lines = ",\n".join(json.dumps(each) for each in records)
        Path(__file__).with_name("grammars.json").write_text(f"[\n{lines}\n]\n")
    return bool(differences)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
