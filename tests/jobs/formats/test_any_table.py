"""Seeded tables as people save them. Each row comes through, or fails by its line, alike in every interface."""

import csv
import io
import json
import random
import re
from dataclasses import dataclass
from pathlib import Path

import openpyxl
import pytest

import shoal
from shoal.jobs.formats.inputs import find_table, read_input
from shoal.options import JobOptions
from tests.support.serving import serving
from tests.support.sheets import ROUTE, ended, start, survey_in_process, upload

WESTERN = ["Très bon café", "It’s £5, naïvely", "Größe für Äpfel"]  # noqa: RUF001
TEXTS = {
    **dict.fromkeys(["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "cp1252"], WESTERN),
    "cp1251": ["Хороший чайник", "Сломался через день"],
    "gbk": ["这个水壶很好用", "用了一天就坏了"],
    "shift_jis": ["一日で壊れた", "このケトルはすぐに壊れました。"],
}
PLAIN = ["Good kettle", "no, comment", "Broke; sadly", 'The "best" one', "Dear Sir,\nit leaks, badly", "tea | coffee"]
TITLES = [
    ["Customer feedback"],
    ["Comment"],
    ["Exported by:", "Jo"],
    ["Report", "", "2026-02-01"],
    ["Customer", "All"],
    [],
]
TEMPLATE = "{customer}: {comment}"


@dataclass
class Case:
    path: Path
    rows: list[tuple[str, str]]  # each one's customer and comment
    lines: int
    has_stray_quotes: bool = False


def write_case(seed, folder):
    rng = random.Random(seed)
    encoding = list(TEXTS)[seed % len(TEXTS)]
    comments = [*TEXTS[encoding], *rng.choices(PLAIN, k=rng.randint(3, 6))]
    rng.shuffle(comments)
    rows = [(rng.choice(["Ann", "Bob Lee", "Cy"]), comment) for comment in comments]
    columns = rng.sample(["ID", "Customer", "Comment", *rng.sample(["Town", "Stars"], rng.randint(0, 2))], k=3)
    columns += [name for name in ("ID", "Customer", "Comment") if name not in columns]
    above = rng.sample(TITLES, rng.randint(0, 3))
    if rng.random() < 0.2:
        above.append(["Who", *[""] * (len(columns) - 2), "What"])
    header = [*columns, *[""] * (rng.random() < 0.2)]

    def cells(number):
        customer, comment = rows[number]
        values = {"ID": number + 1, "Customer": customer, "Comment": comment, "Town": "Gent", "Stars": 4, "": "seen"}
        return [values[name] for name in header]

    if seed % 5 == 4:
        first = rng.randrange(len(rows) - 2)
        merged = range(first, first + rng.randint(2, 3))
        for number in merged:
            rows[number] = rows[first][0], rows[number][1]
        sheet = openpyxl.Workbook().active
        for line in (*above, header, *map(cells, range(len(rows)))):
            sheet.append([cell or None for cell in line])
        column, top = columns.index("Customer") + 1, len(above) + 2
        sheet.merge_cells(None, top + merged[0], column, top + merged[-1], column)
        sheet.parent.save(path := folder / f"{seed}.xlsx")
        return Case(path, rows, len(above) + 1 + len(rows))

    separator, end, pads = ",;\t|"[seed // 2 % 4], rng.choice(["\n", "\r\n"]), rng.random() < 0.5

    def text_line(values):
        csv.writer(text := io.StringIO(), delimiter=separator).writerow(
            [*values, *[""] * (pads * len(header) - len(values))]
        )
        return text.getvalue().removesuffix("\r\n")

    lines = [text_line(cells(number)) for number in range(len(rows))]
    plain = [number for number, (_, comment) in enumerate(rows) if comment in PLAIN]
    stray = sorted(rng.sample(plain, rng.choice([0, 0, 1, 2])))
    for number, comment in zip(stray, ['"Great', 'It is 5"'], strict=False):
        rows[number] = rows[number][0], comment
        lines[number] = separator.join(map(str, cells(number)))
    lines.insert(rng.randint(1, len(lines)), rng.choice([text_line([]), text_line(header)]))
    text = "\n".join([*map(text_line, above), text_line(header), *lines]) + "\n"
    (path := folder / f"{seed}.{'tsv' if separator == chr(9) else 'csv'}").write_bytes(
        text.replace("\n", end).encode(encoding)
    )
    return Case(path, rows, text.count("\n"), has_stray_quotes=bool(stray))


def check_rows(case, rows):
    """`rows` are each one's customer, comment and error. Only a stray quote excuses an error."""
    assert len(rows) == len(case.rows)
    for (*values, error), expected in zip(rows, case.rows, strict=True):
        assert (case.has_stray_quotes and "quote" in error) if error else tuple(values) == expected


def test_each_table_gives_all_its_rows_and_accounts_for_all_its_lines(tmp_path):
    for seed in range(400):
        case = write_case(seed, tmp_path)
        input = read_input(case.path, JobOptions(template=TEMPLATE))
        rows = [
            (None, None, row.error) if row.error else (*row.body["messages"][0]["content"].split(": ", 1), None)
            for row in input.rows
        ]
        check_rows(case, rows)
        assert (input.lines.total, input.lines.rows) == (case.lines, len(rows)), seed
        assert find_table(case.path, JobOptions(), None).reading == input.reading, seed
        again = read_input(case.path, JobOptions(template=TEMPLATE, **input.reading.options()))
        assert [row.error for row in again.rows] == [error for *_, error in rows] and again.lines == input.lines, seed


@pytest.mark.usefixtures("home")
def test_the_command_python_and_the_dashboard_read_each_table_alike(batch, tiny, tmp_path, monkeypatch):
    def picked(rows):
        return [(row["Customer"], row["Comment"], row["error"] or None) for row in rows]

    survey_in_process(monkeypatch)
    with serving(tiny) as served, shoal.Engine(tiny) as engine:
        for seed in range(10):
            case = write_case(seed, tmp_path)
            status = batch(case.path, "-o", f"{seed}.jsonl", "--template", TEMPLATE, "--max-tokens", 1)
            command = picked(map(json.loads, Path(f"{seed}.jsonl").read_bytes().splitlines()))
            check_rows(case, command)
            errors = [error for *_, error in command if error]
            assert status == (3 if errors else 0) and all(re.match(r"line \d+: ", error) for error in errors)

            sampling = shoal.Sampling(max_tokens=1)
            python = engine.batch(case.path, f"python-{seed}.csv", template=TEMPLATE, sampling=sampling, progress=False)

            id = upload(served, case.path.read_bytes(), case.path.name).json()["id"]
            (preview,) = served.http.get(f"{ROUTE}/{id}/tables").json()["data"]
            task = {"template": TEMPLATE, "sheet": preview["reading"]["sheet"], "max_tokens": 1}
            start(served, id, task).raise_for_status()
            ended(served, id)
            download = served.http.get(f"{ROUTE}/{id}/output.csv").content.decode("utf-8-sig")
            assert picked(python) == picked(csv.DictReader(io.StringIO(download, newline=""))) == command
            assert f"the input has {preview['lines']}" in batch.printed and preview["faults"] == len(errors)
