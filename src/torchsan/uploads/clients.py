"""Catch the requests of httpx, requests and urllib, and answer those that write to a known service."""

import io
import json
import re
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any
from urllib.parse import urlsplit

from torchsan.uploads import hub, trackers
from torchsan.uploads.hold import CaughtCall, Hold
from torchsan.uploads.request import Answer, Request

# Packages that send requests for their caller.
CARRIERS = re.compile(
    r"(torchsan\.uploads|httpx2?|requests\w*|urllib|contextlib|wrapt|sentry_sdk|opentelemetry\.instrumentation"
    r"|gradio_client|databricks\.sdk|wandb_gql)\b"
)
# Trackers also read by POST, and MLflow calls language models that way. The last part of the path tells.
READS = re.compile(r"(?<![a-z])(get(?!.or)|search|list|query|download|login|token|invocations|completions|messages)")


def patch_httpx(hold: Hold, httpx: Any) -> None:
    def send(call: CaughtCall) -> Any:
        sent = call.kwargs.get("request") or call.args[1]

        def respond(answer: Answer) -> Any:
            return httpx.Response(answer.status, headers=answer.headers, json=answer.json, request=sent)

        request = Request(sent.method, str(sent.url), sent.headers, _bytes(getattr(sent, "_content", None)))
        return _send(hold, request, call, respond)

    hold.wrap(httpx, "Client.send", send)


def patch_requests(hold: Hold, requests: Any) -> None:
    def send(call: CaughtCall) -> Any:
        sent = call.kwargs.get("request") or call.args[1]

        def respond(answer: Answer) -> Any:
            response = requests.Response()
            response.status_code, response.url, response.request = answer.status, sent.url, sent
            response.headers.update({"Content-Type": "application/json", **answer.headers})
            response.raw = io.BytesIO(json.dumps(answer.json).encode())
            return response

        return _send(hold, Request(sent.method, sent.url, sent.headers, _bytes(sent.body)), call, respond)

    hold.wrap(requests, "Session.send", send)


def patch_urllib(hold: Hold, urllib: Any) -> None:
    def send(call: CaughtCall) -> Any:
        sent = call.kwargs.get("req") or call.args[2]

        def respond(answer: Answer) -> Any:
            content = io.BytesIO(json.dumps(answer.json).encode())
            response = urllib.addinfourl(content, urllib.email.message_from_string(""), sent.full_url, answer.status)
            response.msg = response.reason = "held back"
            return response

        return _send(hold, Request(sent.get_method(), sent.full_url, sent.headers, _bytes(sent.data)), call, respond)

    hold.wrap(urllib, "AbstractHTTPHandler.do_open", send)


def _send(hold: Hold, request: Request, call: CaughtCall, respond: Callable[[Answer], Any]) -> Any:
    caller = _caller()
    if hub.is_addressed(request, caller):
        return hub.send(hold, request, call.proceed, respond)
    service = trackers.SERVICES.get(caller.partition(".")[0])
    if service is None or not _writes(request):
        return call.proceed()
    hold.report(service, "a request that writes")  # The URL may be a secret, as a webhook's is.
    return respond(Answer({"data": {}}))


def _writes(request: Request) -> bool:
    action = urlsplit(request.url).path.rstrip("/").rpartition("/")[2]
    if request.method != "POST":
        return not request.only_reads
    if action == "graphql":
        return not re.search(rb'"query":\s*"(\s|\\n)*(query|fragment|\{)', request.body) or b"mutation " in request.body
    return not READS.search(action)


def _caller() -> str:
    """Return the module that made the request. A service's address can be anything, so its library identifies it."""
    frame: FrameType | None = sys._getframe()
    while frame and CARRIERS.match(str(frame.f_globals.get("__name__"))):
        frame = frame.f_back
    return str(frame.f_globals.get("__name__")) if frame else ""


def _bytes(body: object) -> bytes:
    return body.encode(errors="replace") if isinstance(body, str) else body if isinstance(body, bytes) else b""
