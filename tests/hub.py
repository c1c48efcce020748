"""A stand-in for the Hugging Face Hub on loopback, for the real client to talk to."""

import base64
import hashlib
import json
import re
import threading
from contextlib import contextmanager
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

from huggingface_hub import DatasetCard

TOKEN = "hf_standInToken"
PAGE = 50  # Entries in a page of a listing.


@dataclass
class Repo:
    files: dict = field(default_factory=dict)
    gated: bool = False
    private: bool = False
    license: str | None = None

    @property
    def commit(self):
        return hashlib.sha1(
            repr(sorted((name, len(data)) for name, data in self.files.items())).encode()
        ).hexdigest()


class Hub(ThreadingHTTPServer):
    def __init__(self, home):
        super().__init__(("127.0.0.1", 0), Handler)
        self.repos = {}  # By "datasets/owner/name" or "models/owner/name".
        self.served = {}  # Bytes, by file.
        self.commits = []  # The paths of each.
        self.cut_short = 0  # How many of the next large replies break off halfway.
        self.failures = {}  # The statuses that the next requests get, by action.
        self.meanwhile = {}  # Files that someone else commits before the next commit arrives.
        self.requests = 0
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.env = {"HF_ENDPOINT": self.url, "HF_HOME": str(home), "HF_HUB_OFFLINE": "0", "HF_TOKEN": TOKEN}
        self.env |= {"HF_HUB_DISABLE_XET": "1", "HF_HUB_CACHE": str(home / "hub")}


@contextmanager
def running_hub(home):
    with Hub(home) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        yield hub
        hub.shutdown()


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *arguments):
        pass

    def do_GET(self):
        url = urlsplit(self.path)
        self.query = parse_qs(url.query)
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if url.path in ("/api/repos/create", "/api/validate-yaml"):
            return (
                self.create() if url.path.endswith("create") else self.reply({"errors": [], "warnings": []})
            )
        route = re.fullmatch(
            r"/(api/)?(?:(datasets|models)/)?([^/]+/[^/]+)(?:/([\w-]+)(?:/([^/]+)(?:/(.*))?)?)?", url.path
        )
        repo = route and self.server.repos.get(f"{route[2] or 'models'}/{route[3]}")
        allowed = self.headers.get("Authorization") == f"Bearer {TOKEN}"
        if not repo or (repo.private and not allowed):
            return self.fail(404, "RepoNotFound")
        name, action, revision, path = route[3], route[4] or "revision", route[5], unquote(route[6] or "")
        if repo.gated and not allowed and action in ("auth-check", "resolve"):
            return self.fail(401, "GatedRepo")
        if revision not in (None, "main", repo.commit):
            return self.fail(404, "RevisionNotFound")
        if self.server.failures.get(action):
            return self.fail(self.server.failures[action].pop(0), "Trouble", {"RateLimit": '"api";r=0;t=0'})
        self.server.requests += action == "resolve"
        return getattr(self, action.replace("-", "_"))(name, repo, path)

    do_HEAD = do_POST = do_GET

    def create(self):
        if self.headers.get("Authorization") != f"Bearer {TOKEN}":
            return self.fail(401, "Unauthorized")
        asked = json.loads(self.body)
        name = f"{asked['type']}s/{asked['organization']}/{asked['name']}"
        status = 409 if name in self.server.repos else 200
        self.server.repos.setdefault(
            name, Repo(private=asked.get("private") or asked.get("visibility") == "private")
        )
        return self.reply({"url": f"{self.server.url}/{name}"}, status)

    def preupload(self, name, repo, path):
        files = json.loads(self.body)["files"]
        self.reply(
            {"files": [{"path": f["path"], "uploadMode": "regular", "shouldIgnore": False} for f in files]}
        )

    def commit(self, name, repo, path):
        (_, header), *changes = [
            (line["key"], line["value"]) for line in map(json.loads, self.body.splitlines())
        ]
        repo.files |= self.server.meanwhile
        if header.get("parentCommit", repo.commit) != repo.commit:
            return self.fail(412, "A commit has happened since")
        for kind, change in changes:
            if kind == "file":
                repo.files[change["path"]] = base64.b64decode(change["content"])
            else:
                del repo.files[change["path"]]
        self.server.commits.append([change["path"] for _, change in changes])
        return self.reply(
            {"commitOid": repo.commit, "commitUrl": f"{self.server.url}/datasets/{name}/commit/{repo.commit}"}
        )

    def auth_check(self, name, repo, path):
        self.reply({})

    def revision(self, name, repo, path):
        siblings = [{"rfilename": file} for file in repo.files]
        gated = "auto" if repo.gated else False
        card = {"license": repo.license} | DatasetCard(
            repo.files.get("README.md", b"").decode()
        ).data.to_dict()
        self.reply(
            {
                "id": name,
                "sha": repo.commit,
                "gated": gated,
                "private": repo.private,
                "cardData": card,
                "siblings": siblings,
            }
        )

    def tree(self, name, repo, path):
        prefix = f"{path}/" if path else ""
        below = [entry for entry in self.entries(repo) if entry["path"].startswith(prefix)]
        if path and not below:
            return self.fail(404, "EntryNotFound")
        if self.query.get("recursive", ["false"])[0].lower() != "true":
            below = [entry for entry in below if "/" not in entry["path"][len(prefix) :]]
        start, headers = int(self.query.get("cursor", [0])[0]), {}
        if start + PAGE < len(below):
            following = re.sub(r"&cursor=\d+", "", self.path)
            headers["Link"] = f'<{self.server.url}{following}&cursor={start + PAGE}>; rel="next"'
        return self.reply(below[start : start + PAGE], headers=headers)

    def paths_info(self, name, repo, path):
        wanted = parse_qs(self.body.decode()).get("paths") or json.loads(self.body)["paths"]
        self.reply([entry for entry in self.entries(repo) if entry["path"] in wanted])

    def resolve(self, name, repo, path):
        headers = {"X-Repo-Commit": repo.commit}
        if path not in repo.files:
            return self.fail(404, "EntryNotFound", headers)
        data, status = repo.files[path], 200
        headers |= {
            "ETag": f'"{hashlib.sha1(path.encode() + data[:999]).hexdigest()}"',
            "Accept-Ranges": "bytes",
        }
        if wanted := re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", "")):
            start, end = int(wanted[1]), min(int(wanted[2] or len(data)) + 1, len(data))
            headers["Content-Range"] = f"bytes {start}-{end - 1}/{len(data)}"
            data, status = data[start:end], 206
        if self.command == "GET":
            self.server.served[path] = self.server.served.get(path, 0) + len(data)
        return self.reply(data, status, headers)

    @staticmethod
    def entries(repo):
        folders = {
            file[:end] for file in repo.files for end, character in enumerate(file) if character == "/"
        }
        listed = [
            {"type": "directory", "path": folder, "oid": "0" * 40, "size": 0} for folder in sorted(folders)
        ]
        return listed + [
            {"type": "file", "path": file, "oid": hashlib.sha1(file.encode()).hexdigest(), "size": len(data)}
            for file, data in sorted(repo.files.items())
        ]

    def fail(self, status, code, headers=None):
        self.reply({"error": code}, status, {"X-Error-Code": code, **(headers or {})})

    def reply(self, content, status=200, headers=None):
        data = json.dumps(content).encode() if isinstance(content, dict | list) else content
        self.send_response(status)
        for name, value in {"Content-Length": len(data), **(headers or {})}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET" and len(data) > 100_000 and self.server.cut_short > 0:
            self.server.cut_short -= 1
            data = data[: len(data) // 2]
        if self.command != "HEAD":
            self.wfile.write(data)
