"""PDFs and text files, through each way of attaching one."""

import base64
import io

import pytest
from PIL import Image

import shoal
from shoal.cli.prompts import Attachments
from shoal.text import documents
from shoal.text.documents import file_part, read_document
from tests.support.documents import REPORT, pdf
from tests.support.tiny_models.fixed_towers import write_tower_model

ONE = shoal.Sampling(max_tokens=1)
TEXT = "\n\n".join(f"[Page {number}]\n{text}" for number, text in enumerate(REPORT, 1))


def asking(part):
    return [{"role": "user", "content": [part, {"type": "text", "text": "Who?"}]}]


def prompt_seen(steps):
    return bytes(token for spans in steps.seen for span in spans for token in span.tokens if token < 256).decode()


def test_a_pdf_gives_its_pages_text_and_a_picture_of_each_that_has_none():
    assert read_document(pdf(*REPORT, ""), "a.pdf", with_pictures=False).text == TEXT
    mixed = read_document(pdf("One", None), "a.pdf", with_pictures=True)
    picture = Image.open(io.BytesIO(base64.b64decode(mixed.pictures[0].partition(",")[2])))
    assert mixed.text == "[Page 1]\nOne\n\n[Page 2]\n(This page is the attached picture 1.)"
    assert picture.height == 1536 and picture.getpixel((600, 700)) == pytest.approx((204, 26, 26), abs=8)


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (pdf("a", None, "b", None, None, None), "no text on pages 2, 4-6, and this model reads no pictures"),
        (pdf("", ""), "only blank pages"),
        (pdf(*REPORT)[:300], "damaged"),
        (pdf(*["a"] * 1001), "over 1,000 pages"),
        (b"PK\x03\x04word", "not text or a PDF"),
        (b" \n", "is empty"),
    ],
    ids=["scan", "blank", "cut", "long", "zip", "empty"],
)
def test_what_cannot_be_read_is_named(data, words):
    with pytest.raises(shoal.ShoalError, match=f"^a.pdf .*{words}"):
        read_document(data, "a.pdf", with_pictures=False)


def test_a_slow_pdf_is_given_up(monkeypatch):
    monkeypatch.setattr(documents, "PDF_SECONDS", 0.001)
    with pytest.raises(shoal.ShoalError, match="takes over"):
        read_document(pdf("slow"), "a.pdf", with_pictures=False)


@pytest.mark.parametrize("data", [pdf(*REPORT), TEXT.replace("\n", "\r\n").encode("utf-16")], ids=["pdf", "text"])
def test_each_dialect_shows_the_model_the_same_text(tiny_server, steps, data):
    encoded, settings = base64.b64encode(data).decode(), {"max_tokens": 1, "cache_prompt": False}
    url, source = (
        f"data:application/pdf;base64,{encoded}",
        {"type": "base64", "media_type": "application/pdf", "data": encoded},
    )
    given = [{"type": "input_file", "filename": "r", "file_data": url}, {"type": "input_text", "text": "Who?"}]
    for path, body in {
        "/v1/chat/completions": {"messages": asking(file_part("r", url))},
        "/v1/messages": {"messages": asking({"type": "document", "title": "r", "source": source})},
        "/v1/responses": {"input": [{"role": "user", "content": given}]},
    }.items():
        steps.seen.clear()
        tiny_server.post(path, **body, **settings).raise_for_status()
        assert f"r:\n```\n{TEXT}\n```\n\nWho?" in prompt_seen(steps), path
    assert tiny_server.post("/dashboard/document", name="r", data=url, with_pictures=False).json()["text"] == TEXT


def test_a_refused_file_names_its_field_and_does_not_block_later_turns(tiny_server):
    scan = asking(file_part("scan.pdf", pdf(None)))
    error = tiny_server.post("/v1/chat/completions", messages=scan).json()["error"]
    assert error["param"] == "messages[0].content[0]" and "scan.pdf has no text on page 1" in error["message"]
    assert tiny_server.post(
        "/v1/chat/completions", messages=[*scan, {"role": "user", "content": "Hi"}], max_tokens=1
    ).is_success
    by_id = asking({"type": "file", "file": {"file_id": "file-1"}})
    assert "file_data" in tiny_server.post("/v1/chat/completions", messages=by_id).json()["error"]["message"]


def test_a_vision_model_gets_a_scanned_page_as_a_picture(tmp_path, steps):
    (tmp_path / "scan.pdf").write_bytes(pdf("One", None))
    with shoal.Engine(write_tower_model(tmp_path / "model", "idefics3"), ctx_size=2048) as engine:
        engine.chat([Attachments([str(tmp_path / "scan.pdf")]).message("What?")], ONE)
    assert any(span.images for spans in steps.seen for span in spans)


def test_a_job_reads_a_column_of_paths_and_fails_only_the_rows_that_it_cannot(tiny, tmp_path, steps):
    (tmp_path / "a.pdf").write_bytes(pdf(*REPORT))
    (tmp_path / "b.txt").write_text("Plain words.")
    (tmp_path / "c.pdf").write_bytes(pdf(None))
    (tmp_path / "rows.csv").write_text("file,n\na.pdf,1\nb.txt,2\nc.pdf,3\nabsent.pdf,4\n")
    with shoal.Engine(tiny, ctx_size=1024, parallel=1) as engine:
        for name, options in (("text", {"sampling": ONE}), ("labels", {"choices": ["yes", "no"]})):
            steps.seen.clear()
            job = {"template": "Is it a club?", "document_column": "file", "progress": False}
            rows = engine.batch(tmp_path / "rows.csv", tmp_path / f"{name}.jsonl", **job, **options)
            assert [bool(row.get("error")) for row in rows] == [False, False, True, True]
            assert "c.pdf has no text on page 1" in rows[2]["error"] and "can't be read" in rows[3]["error"]
            assert name == "labels" or ("Silver Darling" in prompt_seen(steps) and "Plain words." in prompt_seen(steps))
