import base64
import io
import json
import os

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from shoal.jobs.formats.inputs import picture_folder, read_input
from shoal.jobs.formats.records import MemoryRows
from shoal.jobs.formats.rows import JobError, attach_files
from shoal.options import JobOptions


def sent(source, template="Describe it.", image_column="photo"):
    """Each row's picture and text, or its error."""
    found = []
    for row in read_input(source, JobOptions(template=template, image_column=image_column)).rows:
        try:
            if row.error:
                raise JobError(row.error)
            picture, text = attach_files(row.body, picture_folder(source))["messages"][0]["content"]
            found.append((base64.b64decode(picture["image_url"]["url"].partition(",")[2]), text["text"]))
        except JobError as error:
            found.append(str(error))
    return found


@pytest.fixture
def photo(tmp_path):
    (tmp_path / "my photos").mkdir()
    (path := tmp_path / "my photos" / "é.png").write_bytes(b"picture")
    return path


def test_a_path_starts_from_the_input_however_it_is_typed(tmp_path, photo):
    paths = ["my photos/é.png", " ./my photos/é.png ", "my photos\\é.png", '"my photos/é.png"', str(photo)]
    (tmp_path / "a.csv").write_text("\n".join(["Shots", "n;Photo ", *(f"1;{path}" for path in paths)]), "cp1252")
    (tmp_path / "a.jsonl").write_text("\n".join(json.dumps({"Photo": path}) for path in paths))
    (tmp_path / "a.txt").write_text("\r\n".join(paths), "utf-8")
    for name in ("a.csv", "a.jsonl", "a.txt"):
        assert sent(tmp_path / name) == [(b"picture", "Describe it.")] * len(paths)
    assert sent(tmp_path / "a.csv", "{n}: {photo}")[0] == (b"picture", "1: my photos/é.png")


def test_a_picture_that_cannot_be_read_fails_its_row_with_the_cause(tmp_path, photo):
    getattr(os, "mkfifo", os.mkdir)(tmp_path / "pipe.png")
    with (tmp_path / "huge.png").open("wb") as file:
        file.truncate(25 << 20)
    with pytest.raises(FileNotFoundError) as missing:
        (tmp_path / "gone.png").stat()
    causes = {
        "gone.png": f"'gone.png' can't be read ({missing.value.strerror}); paths start from {tmp_path}",
        " ": "no picture in photo",
        "my photos": "not a file",
        "pipe.png": "not a file",
        "huge.png": "over 24 MiB",
        "a\0.png": "can't be read",
        "a" * 5000: "can't be read",
        "http://127.0.0.1:19300/a.png": "is a URL",
    }
    (tmp_path / "a.jsonl").write_text("\n".join(json.dumps({"photo": path}) for path in [*causes, str(photo)]))
    *errors, good = sent(tmp_path / "a.jsonl")
    assert [cause in error for cause, error in zip(causes.values(), errors, strict=True)] == [True] * len(causes)
    assert good[0] == b"picture"


def test_a_picture_may_be_in_the_row_itself(tmp_path, photo):
    structs = [{"bytes": b"\xff1", "path": "absent.png"}, {"bytes": None, "path": "my photos/é.png"}]
    pq.write_table(pa.table({"prompt": ["a", "b"], "photo": structs, "raw": [b"\xff2", None]}), tmp_path / "a.parquet")
    assert sent(tmp_path / "a.parquet", None) == [(b"\xff1", "a"), (b"picture", "b")]
    assert sent(tmp_path / "a.parquet", None, "raw") == [(b"\xff2", "a"), "it has no picture in raw"]
    (drawn, _), *rest = sent(MemoryRows([Image.new("RGB", (2, 1), "red"), photo, {"photo": b"\xff3"}]))
    assert Image.open(io.BytesIO(drawn)).tobytes() == b"\xff\0\0" * 2
    assert [data for data, _ in rest] == [b"picture", b"\xff3"]


@pytest.mark.parametrize(("name", "text"), [("a.csv", "prompt,file\na,b.png"), ("a.jsonl", '{"prompt": 1, "file": 2}')])
def test_a_missing_column_of_pictures_is_named(tmp_path, name, text):
    (tmp_path / name).write_text(text)
    with pytest.raises(JobError, match=r"`image_column` is 'photo'.* 'prompt', 'file'"):
        sent(tmp_path / name)


def test_paths_that_are_sent_as_text_get_one_warning(tmp_path, caplog):
    review = "It came broken and/or bent, as you can see in the attached photo.png"
    (tmp_path / "a.tsv").write_text(f"review\tphoto\n{review}\t\nok\tshots/IMG 1.JPG\nok\tb.png\n")
    assert all(row.body for row in read_input(tmp_path / "a.tsv", JobOptions(template="{review} {photo}")).rows)
    (warning,) = caplog.messages
    assert "line 3" in warning and "'photo' as `image_column`" in warning
