"""Answer writes to the Hugging Face Hub in its place, so that the client's own code runs to its end."""

import contextlib
import json
import os
import re
import sys
from collections.abc import Callable
from typing import Any
from urllib.parse import unquote, urlsplit

from torchsan.uploads.hold import CaughtCall, Hold
from torchsan.uploads.request import Answer, Request

HUB = "Hugging Face Hub"
NO_COMMIT = "0" * 40
NO_NUMBER = 999_999  # Of a pull request. Reading it must find no real one.
NO_DATE = "1970-01-01T00:00:00.000Z"
API = re.compile(
    r"(?P<endpoint>.+?)/api/(?P<kind>model|dataset|space|kernel|bucket|repo|collection)s(/(?P<rest>.*))?",
)
ACTIONS = "commit|preupload|paths-info|branch|tag|settings|tree|revision|refs|commits|discussions"
# A repository's name may lack its owner, so the action after it tells where it ends.
REPO = re.compile(rf"(?P<repo>[^/]+/[^/]+(?=/({ACTIONS})\b)|[^/]+(?=/({ACTIONS})/)|[^/]*(/[^/]+)?)/?(?P<action>[^/]*)")
FILE = re.compile(r"/([^/]+/[^/]+)/resolve/")
LFS_BATCH = ".git/info/lfs/objects/batch"


def is_addressed(request: Request, caller: str) -> bool:
    """Say whether a request is for the Hub. Inference is not: it changes nothing."""
    if caller.startswith("huggingface_hub."):
        return not caller.startswith("huggingface_hub.inference")
    endpoints = ("https://huggingface.co/", "https://hf.co/", os.environ.get("HF_ENDPOINT") or "https://hf.co/")
    is_hub = request.url.startswith(endpoints) or "hf_hub/" in str(request.headers.get("user-agent"))
    return is_hub and bool(API.fullmatch(request.url) or FILE.search(request.url) or LFS_BATCH in request.url)


def send(hold: Hold, request: Request, proceed: Callable[[], Any], respond: Callable[[Answer], Any]) -> Any:
    """Answer a write, and pass a read on. A repository that only held writes would have made reads as empty."""
    url = request.url.partition("?")[0]
    api, file = API.fullmatch(url), FILE.search(url)
    named = REPO.match(api["rest"] or "") if api else None
    repo, action = (named["repo"], named["action"]) if named else (file[1] if file else "", "")
    if not (request.only_reads or action == "paths-info" or "/oauth/" in url or _is_lfs_download(request)):
        return respond(Answer(_write(hold, request, api, repo, action)))
    response = proceed()
    if not repo or repo not in hold.written_repos:
        return response
    status = getattr(response, "status_code", None) or response.status
    if status not in (401, 404) or response.headers.get("X-Error-Code") == "EntryNotFound":
        return response
    response.close()
    is_entry = not api or re.search("/tree/[^/]+/.", url)
    return respond(Answer({}, 404, {"X-Error-Code": "EntryNotFound"}) if is_entry else _empty(repo, action))


def _is_lfs_download(request: Request) -> bool:
    return request.url.endswith(LFS_BATCH) and _fields(request.body).get("operation") == "download"


def _write(hold: Hold, request: Request, api: re.Match[str] | None, repo: str, action: str) -> dict[str, Any]:
    """Report a write, and return the Hub's usual answer. The steps that only prepare a commit are not reported."""
    fields, path = _fields(request.body), urlsplit(request.url).path
    if action == "preupload":  # Files for LFS are streamed, and the others would be read into memory.
        return {"files": [{**file, "uploadMode": "lfs", "shouldIgnore": False} for file in fields.get("files", [])]}
    if path.endswith(LFS_BATCH):  # An object without "actions" is one that the Hub has already.
        return {"objects": fields.get("objects", [])}
    if path.endswith("/validate-yaml"):
        return {}
    if api is None:
        hold.report(HUB, "a request that writes")
        return {}
    kind, endpoint, is_deletion = api["kind"], api["endpoint"], request.method == "DELETE"
    if kind == "repo":
        kind, action = fields.get("type") or "model", repo
        repo = (
            fields.get("fromRepo") or f"{fields.get('organization') or _user(request, endpoint)}/{fields.get('name')}"
        )
    if action == "commit":
        count = len(re.findall(rb'"key": ?"(?!header")', request.body))
        what = f"a commit of {count} file{'' if count == 1 else 's'} to {repo}"
    elif action in ("branch", "tag"):
        what = f"the deletion of a {action} of {repo}" if is_deletion else f"a new {action} of {repo}"
    elif kind == "collection":
        what = "a change to a collection"
    elif action in ("create", "delete", ""):
        what = f"the {'deletion' if is_deletion else 'creation'} of {repo}"
    else:
        what = f"a change to {repo} ({action})"
    hold.report(HUB, unquote(what))
    hold.written_repos.add(repo)
    url = f"{endpoint}/{'' if kind == 'model' else kind + 's/'}{repo}"
    commit = {
        "commitUrl": f"{url}/commit/{NO_COMMIT}",
        "commitOid": NO_COMMIT,
        "pullRequestUrl": f"{url}/discussions/{NO_NUMBER}",
    }
    collection: dict[str, Any] = {
        "slug": repo or "held/back",
        "title": fields.get("title"),
        "owner": {},
        "items": [],
        "theme": "",
    }
    collection |= {"lastUpdated": NO_DATE, "position": 0, "private": True, "upvotes": 0}
    return {"url": url, "num": NO_NUMBER, **commit, **(collection if kind == "collection" else {})}


def _empty(repo: str, action: str) -> Answer:
    if action in ("tree", "paths-info", "commits"):
        return Answer([])
    if action == "refs":
        return Answer({"branches": [], "tags": [], "converts": [], "pullRequests": []})
    if action == "discussions":
        about = {
            "num": NO_NUMBER,
            "title": "",
            "status": "open",
            "createdAt": NO_DATE,
            "repo": {"name": repo, "type": "model"},
        }
        changes = {
            "isPullRequest": True,
            "events": [],
            "filesWithConflicts": [],
            "changes": {"base": "refs/heads/main"},
        }
        return Answer({**about, **changes, "discussions": [], "count": 0, "start": 0})
    sizes = {"size": 0, "totalFiles": 0}
    return Answer({"id": repo, "sha": NO_COMMIT, "private": True, "createdAt": NO_DATE, "siblings": [], **sizes})


def _user(request: Request, endpoint: str) -> str:
    """Return the owner of a repository that was named without one."""
    token = request.headers.get("authorization", "").removeprefix("Bearer ")
    with contextlib.suppress(Exception):
        return str(sys.modules["huggingface_hub"].HfApi(endpoint).whoami(token or False)["name"])
    return "user"


def _fields(body: bytes) -> dict[str, Any]:
    with contextlib.suppress(ValueError, TypeError):
        return dict(json.loads(body))
    return {}


def patch_commits(hold: Hold, module: Any) -> None:
    """Make uploads use LFS, since Xet sends from native code. Downloads ask in other modules, and still use Xet."""
    hold.wrap(module, "is_xet_available", lambda _: False)


def patch_api(hold: Hold, module: Any) -> None:
    patch_commits(hold, module)
    hold.wrap(  # Buckets know only Xet.
        module, "HfApi._batch_bucket_files", lambda call: hold.report(HUB, f"files for the bucket {call['bucket_id']}")
    )


def patch_xet(hold: Hold, xet: Any) -> None:
    def refuse(_: CaughtCall) -> None:
        hold.report(HUB, "an upload through Xet, which raised an error")
        raise PermissionError("torchsan holds back a rehearsal's uploads; --allow-uploads lets them through")

    hold.wrap(xet, "upload_files upload_bytes XetSession.new_upload_commit", refuse)


def patch_git(hold: Hold, module: Any) -> None:
    """Keep `Repository`, of huggingface_hub before 1.0, from running `git push`."""

    def push(call: CaughtCall) -> Any:
        hold.report(HUB, "a git push")
        url = call.args[0].git_head_commit_url()
        return (url, None) if call["blocking"] is False else url

    def tag(call: CaughtCall) -> Any:
        if call["remote"]:
            hold.report(HUB, "a git push")
        return call.proceed(remote=None)

    hold.wrap(module, "Repository.git_push", push)
    hold.wrap(module, "Repository.add_tag Repository.delete_tag", tag)
