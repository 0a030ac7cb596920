"""An HTTP request and its made-up answer, in terms that suit every client."""

from collections.abc import Mapping
from typing import Any, NamedTuple


class Request(NamedTuple):
    method: str
    url: str
    headers: Mapping[str, str]
    body: bytes  # Empty if it is streamed.

    @property
    def only_reads(self) -> bool:
        return self.method in ("GET", "HEAD", "OPTIONS")


class Answer(NamedTuple):
    json: Any
    status: int = 200
    headers: Mapping[str, str] = {}
