"""Seeded fuzzers for Shoal's own readers, under a cap on memory and on each case's time.

python -m tests.support.fuzz TARGET[,TARGET...] CASES [SEED]

A target first checks that its undamaged samples give their known content. It returns a function that damages one and
reads it. The reader may refuse that with a ShoalError, but must accept a fair share, and what it accepts is checked
against another library where there is one. Anything else ends the target's run, and names the case's seed.
"""

import csv
import faulthandler
import io
import json
import logging
import multiprocessing
import random
import resource
import signal
import sys
import tempfile
import zipfile
from contextlib import suppress
from pathlib import Path
from unittest import mock

import numpy as np
import openpyxl
import psutil
import safetensors
from gguf import GGUFReader

from shoal import ShoalError
from shoal.checkpoints.gguf_file import open_gguf
from shoal.checkpoints.locate import open_checkpoint
from shoal.jobs.formats.inputs import read_input
from shoal.jobs.formats.outputs import TABLE_SUFFIXES, OutputLayout
from shoal.jobs.store import JobStore, RowResult
from shoal.models.build import build_model
from shoal.options import JobOptions
from shoal.text.chat.detection import detect_format
from shoal.text.chat.replies import ParsedReply, ReplyFormat, ReplyParser
from shoal.text.tokenizers.tokenizer import read_vocabulary
from tests.support.chats.chat_formats import END_OF_TURN, TEMPLATES
from tests.support.models import write_folder
from tests.support.tiny_models import families

MAX_BYTES = 1 << 30
MAX_CPU_SECONDS, MAX_WALL_SECONDS = 10, 300  # for one case. Only a hang reaches the second, however busy the machine.
# What a case returns. It is CONFIRMED if something independent read the same from it, and REFUSED if it gave nothing.
REFUSED, ACCEPTED, CONFIRMED = "refused", "accepted", "confirmed"
# The share of damaged cases that must be confirmed: about two thirds of today's. Most damage to GGUF hits a length.
MIN_CONFIRMED = {"gguf": 0.05, "folders": 0.2, "batch_files": 0.1, "replies": 0.25}

_VALUES = [None, True, -1, 0, 1, 3, 2**31 - 1, 2**63, 10**400, 1e-300, 1e308, -0.5, float("nan")]
_VALUES += ["", "x", "\ud800", [], [[]], [0], {}, {"a": {}}]
_BYTES = [b"\0", b"\xff" * 8, b"\xff\xff\xff\x7f", b'"', b"\n", b"\r", b",", b"{", b"[" * 2000, b"\\ud800"]
_BYTES += [b"\xef\xbb\xbf", b"9" * 5000, b"e999"]
_TEXT = "a b"  # in the tiny models' vocabulary, each byte is its own token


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


def _load(checkpoint):
    """The model's sizes, and the tokens of `_TEXT`."""
    spec, vocabulary = build_model(checkpoint).spec, read_vocabulary(checkpoint)
    tokens = vocabulary.encode(_TEXT)
    return (spec.layers, spec.width, spec.vocabulary), tokens, vocabulary.decode(tokens)


def _load_undamaged(path, folder):
    """What `_load` gives, checked against the config.json in `folder`."""
    sizes, tokens, text = loaded = _load(open_checkpoint(path))
    config = json.loads((folder / "config.json").read_text())
    config = config.get("text_config", config)
    assert sizes == (config["num_hidden_layers"], config["hidden_size"], config["vocab_size"])
    assert tokens[-3:] == list(_TEXT.encode()) and text.endswith(_TEXT)
    return loaded


def _matches_gguf_library(path):
    """False if the library refuses the file, as it does text that is not UTF-8. Otherwise it must read the same."""
    checkpoint = open_gguf(path)
    try:
        # It slices the file for every token, which a plain array does several times faster than a memory map.
        with mock.patch("numpy.memmap", lambda path, mode: np.fromfile(path, np.uint8)):
            reader = GGUFReader(path)
        metadata = {name: field.contents() for name, field in reader.fields.items() if not name.startswith("GGUF.")}
    except (ValueError, KeyError):
        return False
    assert repr(checkpoint.metadata) == repr(metadata)  # so that NaN equals itself
    assert [(name, each.format, each.shape, each.offset) for name, each in checkpoint.tensors.items()] == [
        (each.name, each.tensor_type.name, tuple(each.shape[::-1].tolist()), each.data_offset)
        for each in reader.tensors
    ]
    return True


def gguf(root):
    samples = []
    for name in ("llama 3", "qwen3 moe", "gemma 3", "phi-4 mini"):
        path = families.write_family_gguf(root / f"{name}.gguf", families.write_family(root / name, name))
        assert _matches_gguf_library(path)
        samples.append((path.read_bytes(), _load_undamaged(path, root / name)[0]))

    def case(rng):
        data, sizes = rng.choice(samples)
        (root / "case.gguf").write_bytes(mutated_bytes(rng, data, rng.choice([900, data.rindex(b".weight") + 40])))
        assert _load(open_checkpoint(root / "case.gguf"))[0] == sizes  # which the tensors' shapes fix
        return CONFIRMED if _matches_gguf_library(root / "case.gguf") else ACCEPTED

    return case


def _check_against_safetensors_library(checkpoint):
    expected = {}
    for path in checkpoint.path.glob("*.safetensors"):
        data = path.read_bytes()
        for name, entry in safetensors.deserialize(data):
            tensor = checkpoint.tensors[name]
            assert (tensor.path, tensor.format, list(tensor.shape)) == (path, entry["dtype"], entry["shape"])
            assert data[tensor.offset : tensor.offset + len(entry["data"])] == entry["data"]
            expected[name] = tensor
    assert checkpoint.tensors == expected


def folders(root):
    models = [families.write_family(root / name, name) for name in families.FAMILIES]
    models += [families.write_llava(root / "llava"), families.write_bert(root / "bert", "mean_tokens", True)] * 3
    models += [
        write_folder(root / "sharded", sharded=True),
        write_folder(root / "mlx", quantization={"bits": 4, "group_size": 32}),
    ]
    keys = sorted({key for folder in models for key in json.loads((folder / "config.json").read_text())})
    known = {folder: _load_undamaged(folder, folder) for folder in dict.fromkeys(models)}
    for folder in known:
        _check_against_safetensors_library(open_checkpoint(folder))

    def case(rng):
        folder = rng.choice(models)
        path = rng.choice([*sorted(folder.rglob("*.*")), *[folder / "config.json"] * 4])
        data = path.read_bytes()
        if path.suffix == ".json":
            config_keys = keys if path.name == "config.json" else ()
            path.write_text(json.dumps(mutated_json(rng, json.loads(data), config_keys)))
        else:
            path.write_bytes(mutated_bytes(rng, data, 2000))
        try:
            checkpoint = open_checkpoint(folder)
            loaded = _load(checkpoint)
            assert loaded[0] == known[folder][0]  # which the tensors' shapes fix
            if path.name.startswith("tokenizer"):
                return ACCEPTED
            assert loaded == known[folder]
            _check_against_safetensors_library(checkpoint)
            return CONFIRMED
        finally:
            path.write_bytes(data)

    return case


def _records_by_library(path):
    """Each row's values by its line, as json, csv or openpyxl reads them. It leaves out what they can't read."""
    records = {}
    with suppress(Exception):
        if path.suffix == ".xlsx":
            header, *rows = openpyxl.load_workbook(path, data_only=True).active.values
            return {line: dict(zip(header, row, strict=True)) for line, row in enumerate(rows, 2)}
        data = path.read_bytes()
        lines = io.StringIO(data.decode("utf-16" if data.startswith(b"\xff\xfe") else "utf-8-sig"), newline=None)
        if path.suffix == ".jsonl":
            for line, text in enumerate(lines, 1):
                with suppress(ValueError, RecursionError):
                    records[line] = json.loads(text)
        elif path.suffix != ".txt":
            reader = csv.reader(lines, strict=True)
            header = next(row for row in reader if "prompt" in row)
            while len(header) > 1:  # in a table of one column, Shoal takes commas for text
                line = reader.line_num + 1
                records[line] = dict(zip(header, next(reader), strict=False))
    return records


def _count_confirmed(rows, path, template):
    """How many of the valid rows have the request that a library's values give. None may have another."""
    records, count = _records_by_library(path), 0
    for row in rows:
        if row.error or not isinstance(record := records.get(row.line), dict):
            continue
        if "body" in record:
            assert json.dumps(row.body) == json.dumps(record["body"])
            count += 1
        elif isinstance(prompt := record.get("prompt"), str):
            (message,) = row.body["messages"]
            assert message["content"].endswith(f" {prompt}") if template else message["content"] == prompt
            count += 1
    return count


def batch_files(root):
    book, record = openpyxl.Workbook(), {"id": 1, "prompt": "é", "more": [1.5, {"a": None}]}
    request = {"custom_id": "a", "method": "POST", "url": "/v1/completions", "body": {"prompt": "a"}}
    table = 'Title\nid,prompt\n1,"a,\n""b"""\n2,é\n'
    for row in (["id", "prompt"], [1.5, "a"], [45000, "=A1"], [True, 7]):
        book.active.append(row)
    book.active["A3"].number_format, book.active["B4"].number_format = "yyyy-mm-dd", "0.0%"
    book.save(root / "book.xlsx")
    with zipfile.ZipFile(root / "book.xlsx") as archive:
        parts = {name: archive.read(name) for name in archive.namelist()}
    template, store = JobOptions(template="{id} {prompt}"), JobStore(Path(":memory:"))

    def prompts(path):
        return [row.body["messages"][0]["content"] for row in read_input(path, template).rows if not row.error]

    assert prompts(root / "book.xlsx") == ["1.5 a", "TRUE 700.0%"]  # the formula has no stored value
    for encoding in ("utf-8", "utf-16", "cp1252"):
        for suffix in ("csv", "tsv", "txt"):
            (path := root / f"table.{suffix}").write_bytes(table.encode(encoding))
            assert prompts(path) == ['1 a,\n"b"', "2 é"]
        (path := root / "rows.jsonl").write_bytes(json.dumps(record).encode(encoding))
        assert prompts(path) == ["1 é"]
        path.write_bytes(json.dumps(request).encode(encoding))
        assert [(row.id, row.url, row.body) for row in read_input(path, JobOptions()).rows] == [
            ("a", "/v1/completions", {"prompt": "a"})
        ]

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
            text = text if path.suffix == ".jsonl" else table
            path.write_bytes(mutated_bytes(rng, text.encode(rng.choice(["utf-8", "utf-8", "utf-16", "cp1252"]))))
        chosen = rng.choice([JobOptions(), template])
        store.reset(read_input(path, chosen), {})
        layout = OutputLayout(store.metadata())
        results = [RowResult.rejected(row, row.error or "a") for row in store.pending()]
        assert all(isinstance(json.loads(layout.line(each)), dict) for each in results)
        layout.write_table(io.BytesIO(), rng.choice(TABLE_SUFFIXES), lambda: results, path)
        rows = list(read_input(path, chosen).rows)
        assert sorted(each.line for each in results) == [row.line for row in rows]
        if all(row.error for row in rows):
            return REFUSED
        return CONFIRMED if _count_confirmed(rows, path, chosen.template) else ACCEPTED

    return case


def replies(_):
    calls, tools = [("f", {"a": ["}", 1], "b": "c"}), ("g", {})], {"f": {}, "g": {}}
    syntaxes = [detect_format(template, end_tokens=END_OF_TURN) for template in TEMPLATES.values()]

    def parse(format, pieces):
        parser, reply = ReplyParser(format), ParsedReply()
        for number, piece in enumerate(pieces, 1):
            reply.add(parser.feed(piece, last=number == len(pieces)))
        return reply

    def summary(reply):
        return (
            reply.content,
            reply.reasoning,
            [(call.name, call.arguments, repr(call.parsed())) for call in reply.calls],
        )

    for syntax in syntaxes:
        reply = parse(ReplyFormat(syntax, tools), [syntax.calls.write(calls[:1])])
        assert [(call.name, json.loads(call.arguments)) for call in reply.calls] == calls[:1]

    def case(rng):
        syntax = rng.choice(syntaxes)
        text = rng.choice(["", "<think>a</think> "]) + syntax.calls.write(calls)
        text, size = mutated_bytes(rng, text.encode()).decode(errors="replace"), rng.randint(1, 9)
        format = ReplyFormat(syntax, tools, rng.random() < 0.8)
        reply = parse(format, [text])
        assert summary(reply) == summary(parse(format, [text[at : at + size] for at in range(0, len(text) + 1, size)]))
        if not (whole := [call for call in reply.calls if call.parsed() is not None]):
            return REFUSED
        assert all(call.name in text and repr(call.parsed()) == repr(json.loads(call.arguments)) for call in whole)
        return CONFIRMED if any((call.name, call.parsed()) in calls for call in whole) else ACCEPTED

    return case


TARGETS = {each.__name__: each for each in (gguf, folders, batch_files, replies)}


def check_shares(target, outcomes):
    accepted, confirmed = len(outcomes) - outcomes.count(REFUSED), outcomes.count(CONFIRMED)
    counts = f"{accepted} of {len(outcomes)} cases were accepted, and {confirmed} confirmed"
    if len(outcomes) >= 100:  # a few seeds, run to repeat a failure, prove nothing
        assert confirmed >= MIN_CONFIRMED[target] * len(outcomes), f"only {counts}"
    return counts


def outcome_of(case, seed):
    try:
        return case(random.Random(seed))
    except ShoalError:
        return REFUSED


def _run(target, seeds):
    with tempfile.TemporaryDirectory() as folder:
        case, outcomes = TARGETS[target](Path(folder)), []
        cap = psutil.Process().memory_info().vms + MAX_BYTES
        resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
        faulthandler.register(signal.SIGPROF, chain=True)  # prints where it was, and then ends the process
        for seed in seeds:
            print(f"\r{target}: seed {seed} ", end="", flush=True)
            signal.setitimer(signal.ITIMER_PROF, MAX_CPU_SECONDS)
            faulthandler.dump_traceback_later(MAX_WALL_SECONDS, exit=True)
            outcomes.append(outcome_of(case, seed))
        signal.setitimer(signal.ITIMER_PROF, 0)
        faulthandler.cancel_dump_traceback_later()
    print(f"\r{target}: passed; {check_shares(target, outcomes)}", end="")


if __name__ == "__main__":
    logging.disable()
    first = int(sys.argv[3]) if sys.argv[3:] else 0
    seeds, failed = range(first, first + int(sys.argv[2])), False
    for target in sys.argv[1].split(","):  # each in a fork, so that they share the imports and fail apart
        process = multiprocessing.get_context("fork").Process(target=_run, args=(target, seeds))
        process.start()
        process.join()
        print(flush=True)
        failed |= bool(process.exitcode)
    sys.exit(failed)
