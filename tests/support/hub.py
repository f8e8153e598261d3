"""A stand-in for the Hugging Face hub, on loopback."""

import hashlib
import json
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from socketserver import TCPServer

REVISION = "1" * 40


class Hub(ThreadingHTTPServer):
    request_queue_size = 64  # Shoal opens eight connections at once, and the default of five would make some retry

    def __init__(self, address="127.0.0.1", port=0):
        super().__init__((address, port), _HubHandler)
        self.url = f"http://{address}:{self.server_port}"
        self.repositories = {}  # id: {file name: bytes}
        self.sent = []  # (file name, first byte)
        self.ranges = []  # (file name, first byte, bytes) of each request for a part of a file
        self.ignores_ranges = False
        self.damage = lambda data: data  # applied to large files
        self.drop_after = {}  # a file's name, or that and a range's start: the bytes after which it is next cut
        self.xet = {}  # file name: its hash in the Xet store at `xet_url`
        self.xet_url = None
        self.on_send = self.on_range = lambda: None
        self.limited = lambda request: False  # whether to answer it with a 429
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def server_bind(self):
        TCPServer.server_bind(self)  # HTTPServer's would look its own name up
        self.server_port = self.server_address[1]

    def add_folder(self, name, folder):
        self.repositories[name] = {path.name: path.read_bytes() for path in folder.iterdir()}


class _HubHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        if self.path == "/xet-read-token":
            token = {"accessToken": "token", "exp": 2**40, "casUrl": self.server.xet_url}
            return self._send(200, json.dumps(token).encode(), {})
        if self.server.limited(self):
            return self._send(429, b"{}", {"RateLimit": '"api";r=0;t=123'})
        parts = self.path.partition("?")[0].removeprefix("/api/models").strip("/").split("/")
        asked = "/".join(parts[:2])  # the real hub redirects any letter case to the repository's own
        name = next((each for each in self.server.repositories if each.casefold() == asked.casefold()), asked)
        files, file = self.server.repositories.get(name), "/".join(parts[4:])
        if files is None or (file and file not in files):
            return self._send(404, b"{}", {"X-Error-Code": "RepoNotFound" if files is None else "EntryNotFound"})
        if self.path.startswith("/api/"):
            info = {"id": name, "sha": REVISION, "siblings": [{"rfilename": file} for file in files]}
            return self._send(200, json.dumps(info).encode(), {})
        first, _, last = self.headers.get("Range", "bytes=0-").removeprefix("bytes=").partition("-")
        start, data = int(first), files[file]
        if last and self.server.ignores_ranges:
            return self._send(200, data, {})
        if last:
            self.server.ranges.append((file, start, len(data[start : int(last) + 1])))
            self.server.on_range()
            limit = self.server.drop_after.pop((file, start), None)
            return self._send(206, data[start : int(last) + 1], {}, limit)
        headers = {"ETag": f'"{hashlib.sha256(data).hexdigest()}"', "X-Repo-Commit": REVISION}
        if file in self.server.xet:
            headers |= {"X-Xet-Hash": self.server.xet[file], "X-Xet-Refresh-Route": f"{self.server.url}/xet-read-token"}
        if self.server.ignores_ranges:
            start = 0
        if start:
            headers["Content-Range"] = f"bytes {start}-{len(data) - 1}/{len(data)}"
        limit = None
        if self.command == "GET":
            self.server.sent.append((file, start))
            self.server.on_send()
            limit = self.server.drop_after.pop(file, None)
        body = (self.server.damage(data) if len(data) > 20_000 else data)[start:]
        self._send(206 if start else 200, body, headers, limit)

    do_HEAD = do_GET

    def _send(self, status, body, headers, limit=None):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            with suppress(ConnectionError):  # a client may want only the start
                self.wfile.write(body[:limit])

    def log_message(self, *_):
        pass
