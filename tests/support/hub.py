"""As much of the Hugging Face Hub as it takes to hand out directories, for tests that cannot use the real one."""

import hashlib
import json
import re
import shutil
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

COMMIT = "c0ffee" + "0" * 34
STALLED = "test/stalled"  # its weights never come
_PATH = re.compile(r"(?:/api/models)?/([^/]+/[^/]+)(?:/(\w+)/([^/]+)/?(.*))?")


def _digest(path):
    return hashlib.sha1(bytes(path)).hexdigest()


@contextmanager
def serving(url, directories, summary_commit=COMMIT, token=None):
    """`directories` is by Hub id. Yields its URL, and a list of each request's sender and path.

    A model's summary names `summary_commit`, while files exist only at main and COMMIT. With a `token`, all is private.
    """
    requests = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            path = urlsplit(self.path).path
            requests.append((self.client_address[0], path))
            model_id, kind, revision, name = _PATH.fullmatch(path).groups()
            directory = directories[model_id]
            if token and self.headers["Authorization"] != f"Bearer {token}":
                self.send_error(401)
            elif revision not in (None, "main", COMMIT):
                self.send_error(404)
            elif model_id == STALLED and kind == "resolve" and name.endswith(".safetensors"):
                self.rfile.read()  # until the caller hangs up
            elif kind == "resolve":
                self._send_file(directory / name)
            elif kind == "tree":
                files = [each for each in directory.iterdir() if each.is_file()]
                self._send_json(
                    [{"type": "file", "path": f.name, "size": f.stat().st_size, "oid": _digest(f)} for f in files]
                )
            else:
                siblings = [{"rfilename": each.name} for each in directory.iterdir() if each.is_file()]
                self._send_json({"id": model_id, "sha": summary_commit, "siblings": siblings})

        do_HEAD = do_GET

        def _send_file(self, path):
            self._send_headers({"Content-Length": path.stat().st_size, "ETag": _digest(path), "X-Repo-Commit": COMMIT})
            if self.command == "GET":
                with path.open("rb") as file:
                    shutil.copyfileobj(file, self.wfile)

        def _send_json(self, value):
            self._send_headers({"Content-Type": "application/json"})
            self.wfile.write(json.dumps(value).encode())

        def _send_headers(self, headers):
            self.send_response(200)
            for name, value in headers.items():
                self.send_header(name, value)
            self.end_headers()

        def log_message(self, *_):
            pass

    address = urlsplit(url)
    with ThreadingHTTPServer((address.hostname, address.port), Handler) as server:
        threading.Thread(target=server.serve_forever).start()
        try:
            yield f"http://{address.hostname}:{server.server_port}", requests
        finally:
            server.shutdown()
