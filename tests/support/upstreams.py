"""An OpenAI-compatible server on loopback that does what a test tells it to."""

import json
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

STALL, DRIP = object(), object()


def completion(text, finish_reason="stop"):
    choice = {"index": 0, "message": {"role": "assistant", "content": text}, "finish_reason": finish_reason}
    return {"choices": [choice], "usage": {"prompt_tokens": 7, "completion_tokens": 3}}


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        mock, body = self.server, json.loads(self.rfile.read(int(self.headers["content-length"])))
        with mock.lock:
            mock.requests.append(body)
            mock.keys.append(self.headers.get("authorization"))
            mock.in_flight += 1
            mock.most_in_flight = max(mock.most_in_flight, mock.in_flight)
        reply = mock.respond(body)
        with mock.lock:
            mock.in_flight -= 1
        with suppress(OSError):
            self._send(reply)

    def _send(self, reply):
        if reply is STALL:
            self.server.closed.wait()
        elif reply is DRIP:
            self.wfile.write(b"HTTP/1.0 200 OK\r\n\r\n")
            while not self.server.closed.wait(0.05):
                self.wfile.write(b" ")
        else:
            status, headers, content = reply if isinstance(reply, tuple) else (200, {}, reply)
            content = completion(content) if isinstance(content, str) else content
            self.send_response(status)
            for name, value in headers.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(content if isinstance(content, bytes) else json.dumps(content).encode())

    def log_message(self, *_):
        pass


class _Server(ThreadingHTTPServer):
    request_queue_size = 128

    def entry(self, name="mock"):
        """For `--upstream`."""
        return f"{name}=some-model@http://127.0.0.1:{self.server_port}/v1"


@contextmanager
def mock_upstream(respond):
    """`respond(body)` gives the answer's text, a JSON body, bytes, `(status, headers, any of those)`, STALL or DRIP."""
    with _Server(("127.0.0.1", 0), _Handler) as mock:
        mock.respond, mock.requests, mock.keys, mock.in_flight, mock.most_in_flight = respond, [], [], 0, 0
        mock.lock, mock.closed = threading.Lock(), threading.Event()
        threading.Thread(target=mock.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield mock
        finally:
            mock.closed.set()
            mock.shutdown()
