import base64
import csv
import json

import numpy as np
import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

import shoal
from tests.support.serving import serving
from tests.support.tiny_models.families import write_bert
from tests.support.tiny_models.fixed_towers import write_tower_model


def test_each_row_is_answered_about_its_own_picture_and_a_missing_one_can_be_retried(batch, tmp_path):
    model, shop = write_tower_model(tmp_path / "model", "llava"), tmp_path / "shop"
    shop.mkdir()
    Image.new("RGB", (30, 20), "red").save(shop / "red.png")
    (shop / "text.png").write_text("not a picture")
    (shop / "in.csv").write_text("photo\nred.png\nblue.jpg\ntext.png\n")
    command = "shop/in.csv", "-o", "out.parquet", "--image-column", "photo", "--template", "Look. What is it?"
    command += "--temperature", 0, "--max-tokens", 6
    assert batch(*command, model=model) == 3
    good, missing, damaged = pq.read_table("out.parquet")["error"].to_pylist()
    assert good is None and missing.startswith("line 3: its picture 'blue.jpg' can't be read")
    assert damaged.startswith("line 4: its picture 'text.png' is damaged")
    Image.new("RGB", (20, 30), "blue").save(shop / "blue.jpg")
    assert batch(*command, "--retry-failed", model=model) == 3
    answers = []
    with serving(model) as served:
        for name in ("red.png", "blue.jpg"):
            url = "data:image/*;base64," + base64.b64encode((shop / name).read_bytes()).decode()
            parts = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": "Look. What is it?"}]
            chat = {"messages": [{"role": "user", "content": parts}], "temperature": 0, "max_tokens": 6}
            answers.append(served.openai.chat.completions.create(model="default", **chat).choices[0].message.content)
    assert pq.read_table("out.parquet")["output"].to_pylist() == [*answers, None] and answers[0] != answers[1]


def test_an_embedding_models_vectors_are_the_same_in_every_output(batch, tmp_path):
    model, texts = write_bert(tmp_path / "model"), ["one fish", None, "two"]
    pq.write_table(pa.table({"prompt": texts}), tmp_path / "in.parquet")
    for suffix in ("parquet", "jsonl", "csv", "xlsx"):
        assert batch("in.parquet", "-o", f"out.{suffix}", model=model) == 3
    with shoal.Engine(model) as engine:
        first, last = np.asarray(engine.embed([texts[0], texts[2]]), np.float32).tolist()
    table = pq.read_table("out.parquet")
    assert table["output"].type == pa.list_(pa.float32()) and table["output"].to_pylist() == [first, None, last]
    lines = (tmp_path / "out.jsonl").read_text().splitlines()
    assert [json.loads(line)["output"] for line in lines] == [first, None, last]
    for _, *rows in (
        csv.reader((tmp_path / "out.csv").read_text().splitlines()),
        openpyxl.open("out.xlsx").active.values,
    ):
        assert [json.loads(row[1] or "null") for row in rows] == [first, None, last]


def test_only_parquets_full_suffix_gives_parquet(batch, tmp_path):
    (tmp_path / "in.txt").write_text("one\n")
    assert batch("in.txt", "-o", "out.pq", "--max-tokens", 1) == 0
    assert json.loads((tmp_path / "out.pq").read_text())["prompt"] == "one"
