"""Files of OpenAI-style requests, and servers' batches."""

import json
import threading
from contextlib import contextmanager
from unittest.mock import patch

from shoal.service.registry import Registry
from tests.support.serving import wait_until


def request_line(id, url="/v1/chat/completions", **fields):
    body = {"messages": [{"role": "user", "content": "a"}], "max_tokens": 40} | fields
    return json.dumps({"custom_id": id, "url": url, "body": body})


def start(served, *lines, name="in.jsonl", encoding="utf-8"):
    """As the dashboard does. Gives the batch's id."""
    file = served.openai.files.create(file=(name, "\n".join(lines).encode(encoding)), purpose="batch")
    return served.post("/dashboard/batches", input_file_id=file.id).raise_for_status().json()["id"]


def listed(served, id):
    return next(each for each in served.http.get("/dashboard/batches").json()["data"] if each["id"] == id)


def ended(served, id):
    wait_until(lambda: listed(served, id)["status"] in ("completed", "failed", "cancelled"), pause=0.05)
    return listed(served, id)


@contextmanager
def held_loads():
    """Models that start to load in here finish only after it."""
    allowed, load = threading.Event(), Registry._load
    try:
        with patch.object(Registry, "_load", lambda *values: allowed.wait() and load(*values)):
            yield
    finally:
        allowed.set()
