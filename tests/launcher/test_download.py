"""Downloads from a mirror of the Hub, whose summary of a model can name another commit than its files have."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

import pytest

from tests.support.servers import Server

MODEL, SERVED, STALE = "owner/model", "ab" * 20, "cd" * 20


@pytest.fixture
def mirror(tiny_llama):
    files = {path.name: path.read_bytes() for path in tiny_llama.iterdir()}
    ids = {name: hashlib.sha1(content).hexdigest() for name, content in files.items()}
    listing = [{"type": "file", "path": name, "oid": ids[name], "size": len(files[name])} for name in files]
    pages = {}
    for revision in ("main", SERVED):
        pages[f"/api/models/{MODEL}/tree/{revision}"] = json.dumps(listing).encode()
        pages |= {f"/{MODEL}/resolve/{revision}/{name}": content for name, content in files.items()}
    for path, commit in {"": STALE, "/revision/main": STALE, f"/revision/{SERVED}": SERVED}.items():
        pages[f"/api/models/{MODEL}{path}"] = json.dumps({"id": MODEL, "sha": commit}).encode()

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            page = pages.get(urlsplit(self.path).path, b"")
            self.send_response(200 if page else 404)
            self.send_header("X-Repo-Commit", SERVED)
            self.send_header("ETag", hashlib.sha1(page).hexdigest())
            self.send_header("Content-Length", len(page))
            self.end_headers()
            return page

        def do_GET(self):
            self.wfile.write(self.do_HEAD())

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def test_the_commit_is_the_one_that_the_files_have_and_is_remembered_for_offline_use(mirror, tmp_path):
    for offline in "01":
        environment = {"HF_ENDPOINT": mirror, "HF_HUB_OFFLINE": offline}
        with Server("--model-id", MODEL, "--huggingface-hub-cache", tmp_path, environment=environment) as server:
            assert server.client.info().revision == SERVED
