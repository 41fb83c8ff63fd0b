"""A scripted server, for the clients' tests: it says whatever a test needs, which no real model would."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tandem.api.page import PAGE_FILES


class Scripted(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.key = None
        self.pages = {"/v1/models": json.dumps({"data": [{"id": "scripted"}]})}
        self.events = []
        """Dicts to stream; a threading.Event among them is waited for, and bytes are sent as they are."""
        self.requests = []

    def say(self, *deltas, finish="stop"):
        self.events = [{"choices": [{"delta": delta}]} if isinstance(delta, dict) else delta for delta in deltas]
        if finish:
            self.events.append({"choices": [{"delta": {}, "finish_reason": finish}]})
            usage = {"prompt_tokens": 9, "completion_tokens": 4, "prompt_tokens_details": {"cached_tokens": 8}}
            self.events.append({"choices": [], "usage": usage})

    def handle_error(self, request, client_address):
        """Clients hang up on purpose."""


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *arguments):
        pass

    def begin(self, kind):
        offered = self.headers.get("Authorization", "").encode("latin-1")
        refused = self.server.key and self.path not in PAGE_FILES and offered != f"Bearer {self.server.key}".encode()
        self.send_response(401 if refused else 200)
        self.send_header("Content-Type", kind)
        self.end_headers()
        return not refused

    def do_GET(self):
        if path := PAGE_FILES.get(self.path):
            self.begin({".html": "text/html", ".css": "text/css", ".js": "text/javascript"}[path.suffix])
            self.wfile.write(path.read_bytes())
        elif self.begin("text/plain"):
            self.wfile.write(self.server.pages.get(self.path, "").encode())

    def do_POST(self):
        self.server.requests.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
        if self.begin("text/event-stream"):
            for event in self.server.events:
                if isinstance(event, threading.Event):
                    event.wait(60)
                elif isinstance(event, bytes):
                    self.wfile.write(event)
                else:
                    self.wfile.write(f": heartbeat\n\ndata: {json.dumps(event, ensure_ascii=False)}\n\n".encode())
            self.wfile.write(b"data: [DONE]\n\n")


@pytest.fixture
def scripted():
    with Scripted() as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        yield server
        server.shutdown()
