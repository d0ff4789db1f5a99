"""A server on the loopback interface that implements the part of Hugging Face's protocol that downloads use."""

import hashlib
import json
import os
import subprocess
import sys
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

from tools import ROOT

COMMIT = "1" * 40


class HubHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        path = unquote(urlsplit(self.path).path)
        repository = next((name for name in self.server.repositories if f"/{name}/" in f"{path}/"), None)
        if repository is None:
            self.send_error(403)
            return
        files = self.server.repositories[repository]
        if "/resolve/" in path:
            body = files[path.partition(f"{COMMIT}/")[2]]
        elif "/tree/" in path:
            tree = [{"type": "file", "path": name, "size": len(data), "oid": COMMIT} for name, data in files.items()]
            body = json.dumps(tree).encode()
        else:
            siblings = [{"rfilename": name} for name in files]
            body = json.dumps({"id": repository, "sha": COMMIT, "siblings": siblings}).encode()
        self.send_response(200)
        self.send_header("X-Repo-Commit", COMMIT)
        self.send_header("ETag", hashlib.sha1(body).hexdigest())
        self.send_header("Content-Length", len(body))
        self.end_headers()
        is_dropped = self.server.dropped_path and self.server.dropped_path in path
        if self.command == "GET" and not is_dropped:
            self.wfile.write(body)

    do_HEAD = do_GET


class LocalHub(ThreadingHTTPServer):
    def __init__(self, repositories, home_directory):
        super().__init__(("127.0.0.1", 0), HubHandler)
        self.repositories = repositories  # Repository name -> file name -> content. Any other is refused.
        self.home_directory = home_directory
        self.dropped_path = None  # A request whose path contains this is disconnected after its response headers.

    def run_tool(self, name, *arguments, offline=False):
        """Run a tool against this server, with a cache of its own."""
        environment = os.environ | {
            "HF_ENDPOINT": f"http://127.0.0.1:{self.server_port}",
            "HF_HOME": str(self.home_directory),
            "HF_HUB_CACHE": str(self.home_directory / "hub"),
            "HF_HUB_OFFLINE": str(int(offline)),
        }
        command = [sys.executable, "-m", f"tools.{name}", *arguments]
        return subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)


@contextmanager
def serve_hub(repositories, home_directory):
    with LocalHub(repositories, home_directory) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


def check_resume_message(result):
    assert result.returncode == 1
    assert "Traceback" not in result.stderr
    last_line = result.stderr.splitlines()[-1]
    assert "Cannot fetch" in last_line
    assert last_line.endswith("Run it again to resume.")
