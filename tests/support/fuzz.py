"""Seeded mutations for Shoal's own readers, under a cap on memory and on each case's time.

python -m tests.support.fuzz TARGET CASES [SEED]

A reader may accept a case or raise a ShoalError. Anything else ends the run, and names the case's seed.
"""

import faulthandler
import io
import json
import logging
import random
import resource
import sys
import tempfile
import zipfile
from contextlib import suppress
from pathlib import Path

import openpyxl
import psutil

from shoal import ShoalError
from shoal.checkpoints.locate import open_checkpoint
from shoal.jobs.formats.inputs import read_input
from shoal.jobs.formats.outputs import TABLE_SUFFIXES, OutputLayout
from shoal.jobs.storage.job_store import JobStore, RowResult
from shoal.jobs.template import PromptTemplate
from shoal.models.build import build_model
from shoal.text.chat.formats.detection import detect_format
from shoal.text.chat.replies import Reply, ReplyFormat, ReplyParser
from shoal.text.tokenizers.tokenizer import read_vocabulary
from tests.support.chats.chat_formats import END_OF_TURN, TEMPLATES
from tests.support.models import write_folder
from tests.support.tiny_models import families

MAX_BYTES, MAX_SECONDS = 1 << 30, 10

_VALUES = [
    None,
    True,
    -1,
    0,
    1,
    3,
    2**31 - 1,
    2**63,
    10**400,
    1e-300,
    1e308,
    -0.5,
    float("nan"),
    "",
    "x",
    "\ud800",
    [],
    [[]],
    [0],
    {},
    {"a": {}},
]
_BYTES = [
    b"\0",
    b"\xff" * 8,
    b"\xff\xff\xff\x7f",
    b'"',
    b"\n",
    b"\r",
    b",",
    b"{",
    b"[" * 2000,
    b"\\ud800",
    b"\xef\xbb\xbf",
    b"9" * 5000,
    b"e999",
]


def mutated_bytes(rng, data, within=None):
    data = bytearray(data)
    for _ in range(rng.choice([1, 1, 2, 5])):
        at, piece = rng.randrange(min(within or len(data), len(data)) or 1), rng.choice([*_BYTES, rng.randbytes(1)])
        piece = rng.choice([piece, rng.randbytes(1), data[rng.randrange(len(data) or 1) :][:20]])
        # In a binary header, only a change of the same length gets past the first checks.
        data[at : at + (len(piece) if within else rng.choice([0, 1, len(piece), len(data)]))] = piece
    return bytes(data)


def mutated_json(rng, value, keys=()):
    """A JSON value with one part replaced, or with one of `keys` added."""
    if isinstance(value, dict | list) and value and rng.random() < 0.9:
        copy = value.copy()
        key = rng.choice([*value, *keys]) if isinstance(value, dict) else rng.randrange(len(value))
        copy[key] = mutated_json(rng, value.get(key) if isinstance(value, dict) else value[key])
        return copy
    return rng.choice(_VALUES)


def _open(path):
    checkpoint = open_checkpoint(path)
    build_model(checkpoint)
    vocabulary = read_vocabulary(checkpoint)
    vocabulary.decode(vocabulary.encode("a b"))


def gguf(root):
    names = ["llama 3", "qwen3 moe", "gemma 3", "phi-4 mini"]
    files = [
        families.write_family_gguf(root / f"{n}.gguf", families.write_family(root / n, n)).read_bytes() for n in names
    ]

    def case(rng):
        data = rng.choice(files)
        (root / "case.gguf").write_bytes(mutated_bytes(rng, data, rng.choice([900, data.rindex(b".weight") + 40])))
        _open(root / "case.gguf")

    return case


def folders(root):
    models = [families.write_family(root / name, name) for name in families.FAMILIES]
    models += [families.write_llava(root / "llava"), families.write_bert(root / "bert", "mean_tokens", True)] * 3
    models += [
        write_folder(root / "sharded", sharded=True),
        write_folder(root / "mlx", quantization={"bits": 4, "group_size": 32}),
    ]
    keys = sorted({key for folder in models for key in json.loads((folder / "config.json").read_text())})

    def case(rng):
        folder = rng.choice(models)
        path = rng.choice([*sorted(folder.rglob("*.*")), *[folder / "config.json"] * 4])
        data = path.read_bytes()
        if path.suffix == ".json":
            path.write_text(json.dumps(mutated_json(rng, json.loads(data), keys * (path.name == "config.json"))))
        else:
            path.write_bytes(mutated_bytes(rng, data, 2000))
        try:
            _open(folder)
        finally:
            path.write_bytes(data)

    return case


def batch_files(root):
    book, record = openpyxl.Workbook(), {"id": 1, "prompt": "é", "more": [1.5, {"a": None}]}
    request = {"custom_id": "a", "method": "POST", "url": "/v1/completions", "body": {"prompt": "a"}}
    for row in (["id", "prompt"], [1.5, "a"], [45000, "=A1"], [True, 7]):
        book.active.append(row)
    book.active["A3"].number_format, book.active["B4"].number_format = "yyyy-mm-dd", "0.0%"
    book.save(root / "book.xlsx")
    with zipfile.ZipFile(root / "book.xlsx") as archive:
        parts = {name: archive.read(name) for name in archive.namelist()}

    def case(rng):
        path = root / f"case.{rng.choice(['csv', 'tsv', 'txt', 'jsonl', 'jsonl', 'xlsx'])}"
        if path.suffix == ".xlsx":
            with zipfile.ZipFile(path, "w") as archive:
                damaged_part = rng.choice([*parts, *["xl/worksheets/sheet1.xml"] * 8])
                for name, data in parts.items():
                    archive.writestr(name, mutated_bytes(rng, data) if name == damaged_part else data)
        else:
            sample = rng.choice([record, request])
            text = "\n".join(json.dumps(mutated_json(rng, sample)) for _ in range(3))
            text = text if path.suffix == ".jsonl" else 'Title\nid,prompt\n1,"a,\n""b"""\n2,é\n'
            path.write_bytes(mutated_bytes(rng, text.encode(rng.choice(["utf-8", "utf-8", "utf-16", "cp1252"]))))
        store.reset(read_input(path, rng.choice([None, PromptTemplate("{id} {prompt}")])), {})
        layout, results = (
            OutputLayout(store.metadata()),
            [RowResult.rejected(row, row.error or "a") for row in store.pending()],
        )
        assert all(isinstance(json.loads(layout.line(each)), dict) for each in results)
        layout.write_table(io.BytesIO(), rng.choice(TABLE_SUFFIXES), lambda: results, path)

    store = JobStore(Path(":memory:"))
    return case


def replies(_):
    def parse(format, pieces):
        parser, reply = ReplyParser(format), Reply()
        for number, piece in enumerate(pieces, 1):
            reply.add(parser.feed(piece, last=number == len(pieces)))
        return (
            reply.content,
            reply.reasoning,
            [(call.name, call.arguments, repr(call.parsed())) for call in reply.calls],
        )

    def case(rng):
        convention = detect_format(rng.choice(list(TEMPLATES.values())), end_tokens=END_OF_TURN)
        text = rng.choice(["", "<think>a</think> "]) + convention.calls.write(
            [("f", {"a": ["}", 1], "b": "c"}), ("g", {})]
        )
        text, size = mutated_bytes(rng, text.encode()).decode(errors="replace"), rng.randint(1, 9)
        format = ReplyFormat(convention, {"f": {}, "g": {}}, rng.random() < 0.8)
        assert parse(format, [text]) == parse(format, [text[at : at + size] for at in range(0, len(text) + 1, size)])

    return case


TARGETS = {each.__name__: each for each in (gguf, folders, batch_files, replies)}

if __name__ == "__main__":
    logging.disable()
    with tempfile.TemporaryDirectory() as folder:
        case, first = TARGETS[sys.argv[1]](Path(folder)), int(sys.argv[3]) if sys.argv[3:] else 0
        cap = psutil.Process().memory_info().vms + MAX_BYTES
        resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
        for seed in range(first, first + int(sys.argv[2])):
            print(f"\rseed {seed} ", end="", flush=True)
            faulthandler.dump_traceback_later(MAX_SECONDS, exit=True)
            with suppress(ShoalError):
                case(random.Random(seed))
        faulthandler.cancel_dump_traceback_later()
