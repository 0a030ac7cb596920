"""A server on the loopback address that stands for the Hub and every tracker, and a way to run scripts against it."""

import json
import os
import re
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from importlib.util import find_spec

import pytest
from harness import TIMEOUT, write_script

HOLD = """\
import os, sys
from torchsan.uploads import hold_uploads
def tell(service, what):
    with open("told", "a") as file:
        print(f"{service}: {what}", file=file)
release = hold_uploads(tell, os.path.abspath("held"))
ADDRESS = os.environ["MOCK"]
"""


def needs(library):
    return pytest.mark.skipif(find_spec(library) is None, reason=f"{library} is not installed")


class Handler(BaseHTTPRequestHandler):
    def answer(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0))).decode(errors="replace")
        request = f"{self.command} {self.path} {body}"
        self.server.requests.append(request)
        matches = (content for pattern, content in self.server.answers.items() if re.match(pattern, request, re.S))
        content = next(matches, None)
        self.send_response(404 if content is None else 200)
        if content is None:
            content = {"error": "not found", "error_code": "RESOURCE_DOES_NOT_EXIST"}
            self.send_header("X-Error-Code", "RepoNotFound")
        content = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_header("Content-Length", str(len(content)))
        self.send_header("Content-Type", "application/json")
        self.send_header("ETag", '"etag"')
        self.send_header("X-Repo-Commit", "a" * 40)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content)

    do_GET = do_HEAD = do_POST = do_PUT = do_PATCH = do_DELETE = do_CONNECT = answer

    def log_message(self, *args):
        pass


class MockService(ThreadingHTTPServer):
    """`answers` maps a pattern for "METHOD path body" to JSON or bytes. Any other request gets a 404."""

    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), Handler)
        self.folder, self.requests, self.answers = folder, [], {}
        self.address = f"http://127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    @property
    def writes(self):
        return [request for request in self.requests if not request.startswith(("GET", "HEAD"))]

    @property
    def environment(self):
        """Every address is the mock's, and so is the proxy for any that was forgotten. Telemetry is off."""
        addresses = """MOCK HF_ENDPOINT WANDB_BASE_URL MLFLOW_TRACKING_URI COMET_URL_OVERRIDE SWANLAB_API_HOST
            SWANLAB_WEB_HOST CLEARML_API_HOST CLEARML_WEB_HOST CLEARML_FILES_HOST
            HTTP_PROXY HTTPS_PROXY http_proxy https_proxy"""
        true = """HF_HUB_DISABLE_TELEMETRY HF_HUB_DISABLE_UPDATE_CHECK MLFLOW_DISABLE_TELEMETRY DO_NOT_TRACK
            CLEARML_SUPPRESS_UPDATE_MESSAGE"""
        false = "WANDB_ERROR_REPORTING COMET_ERROR_TRACKING_ENABLE GRADIO_ANALYTICS_ENABLED"
        return {
            **dict.fromkeys(addresses.split(), self.address),
            **dict.fromkeys(true.split(), "true"),
            **dict.fromkeys(false.split(), "false"),
            **dict.fromkeys(["NO_PROXY", "no_proxy"], "127.0.0.1"),
            **dict.fromkeys(["HOME", "HF_HOME", "TMPDIR"], str(self.folder)),
            "HF_TOKEN": "not-a-token",
        }

    def run(self, source, **variables):
        """Run a script with its uploads held. It must end well. Returns what was told."""
        script = write_script(self.folder, source, prelude=HOLD)
        environment = {**os.environ, **self.environment, **variables}
        process = subprocess.run(
            [sys.executable, script], cwd=self.folder, env=environment, timeout=TIMEOUT, check=False
        )
        print(*(request[:300] for request in self.requests), sep="\n")
        assert process.returncode == 0
        told = self.folder / "told"
        return told.read_text().splitlines() if told.exists() else []
