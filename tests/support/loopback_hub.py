"""A Hugging Face Hub on loopback, for the real client to talk to. Faults can be planted by request."""

import base64
import hashlib
import json
import re
import threading
import time
import uuid
from contextlib import suppress
from dataclasses import dataclass, field
from fnmatch import fnmatch
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qs, unquote, urlencode, urlsplit

from support import loopback_xet

TOKEN = "hf_loopbackWriteToken0123456789"
LFS_SUFFIXES = (".gguf", ".safetensors", ".bin", ".onnx", ".h5")
PAGE = 2
# The Hub gives up on a commit of many more.
MOST_FILES = 100
REPO = r"(?P<name>[^/]+/[^/]+?)"
LICENCES = ("apache-2.0", "mit", "llama3.2", "gemma", "other")


class Refusal(Exception):
    def __init__(self, status, code=None):
        self.reply = (status, {"error": code or "refused"}, {"X-Error-Code": code} if code else {})


@dataclass
class Repo:
    """`commits` maps each commit to its files, and each file to the SHA-256 of its bytes."""

    commits: dict = field(default_factory=dict)
    head: str = ""
    private: bool = False
    gated: bool = False
    locked: bool = False
    writable: bool = True
    proposals: list = field(default_factory=list)

    @property
    def files(self):
        return self.commits[self.head]


@dataclass
class Fault:
    """Meets the requests that match, after `skip` of them. `applied` ones take effect before failing."""

    pattern: str
    status: int | None = None
    headers: dict = field(default_factory=dict)
    body: object = field(default_factory=lambda: {"error": "planted"})
    times: int = 1
    skip: int = 0
    applied: bool = False
    action: object = None


class LoopbackHub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repos, self.blobs, self.faults, self.log = {}, {}, [], []
        # hf_xet remembers what it sent to an address, and a port may be used again.
        self.xet_url, self.xorbs, self.received = f"{self.url}/xet-{uuid.uuid4().hex}", {}, 0
        self.lock = threading.RLock()
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def handle_error(self, request, client_address):
        """Tests kill their clients on purpose."""

    def store(self, data):
        digest = hashlib.sha256(data).hexdigest()
        self.blobs[digest] = data
        return digest

    def put(self, name, files, **settings):
        """Commit as a person would. `files` is a folder, or names with bytes, text or None to delete."""
        if isinstance(files, Path):
            files = {p.relative_to(files).as_posix(): p.read_bytes() for p in files.rglob("*") if p.is_file()}
        repo = self.repos.setdefault(name, Repo())
        vars(repo).update(settings)
        encoded = {path: data.encode() if isinstance(data, str) else data for path, data in files.items()}
        repo.head = self.commit(repo, {p: None if d is None else self.store(d) for p, d in encoded.items()})

    def commit(self, repo, changes, parent=None):
        files = {
            path: blob for path, blob in (repo.commits.get(parent or repo.head, {}) | changes).items() if blob
        }
        commit = hashlib.sha1(json.dumps([repo.head, files, len(repo.commits)]).encode()).hexdigest()
        repo.commits[commit] = dict(sorted(files.items()))
        return commit

    def read(self, name, path):
        return self.blobs[self.repos[name].files[path]]

    def plant(self, pattern, status=None, **options):
        self.faults.append(Fault(pattern, status, **options))

    def requests(self, pattern):
        """(request line, bytes of the reply) for each request so far that matches."""
        return [entry for entry in self.log if re.search(pattern, entry[0])]

    def oid(self, path, blob):
        data = self.blobs[blob]
        return (
            blob if path.endswith(LFS_SUFFIXES) else hashlib.sha1(b"blob %d\0" % len(data) + data).hexdigest()
        )


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    ROUTES = (
        ("POST", "/api/repos/create", "create"),
        ("POST", "/api/validate-yaml", "validate_yaml"),
        ("GET", "/api/models", "list_models"),
        ("GET", f"/api/models/{REPO}(?:/revision/(?P<revision>.+))?", "info"),
        ("GET", f"/api/models/{REPO}/tree/(?P<revision>[^/]+)/?", "tree"),
        ("GET", f"/api/models/{REPO}/refs", "refs"),
        ("GET", f"/api/models/{REPO}/auth-check(?P<write>/write)?", "auth_check"),
        ("GET", f"/api/models/{REPO}/discussions", "discussions"),
        ("POST", f"/api/models/{REPO}/preupload/(?:main|refs/pr/\\d+)", "preupload"),
        ("POST", rf"/api/models/{REPO}/commit/(?:main|refs/pr/(?P<number>\d+))", "commit"),
        ("POST", rf"/api/models/{REPO}/discussions/(?P<number>\d+)/(?P<change>\w+)", "change_proposal"),
        ("POST", rf"/{REPO}\.git/info/lfs/objects/batch", "lfs_batch"),
        ("PUT", r"/lfs/(?P<oid>\w+)", "lfs_put"),
        ("GET", f"/api/models/{REPO}/xet-(?P<right>read|write)-token/.+", "xet_token"),
        ("POST", r"/xet-\w+/v1/xorbs/default/(?P<xorb>\w+)", "xet_put"),
        ("POST", r"/xet-\w+(?:/v1)?/shards", "xet_shard"),
        ("GET", r"/xet-\w+/v1/reconstructions/(?P<blob>\w+)", "xet_reconstruction"),
        ("GET", r"/xet-\w+/data/(?P<blob>\w+)", "xet_get"),
        ("GET HEAD", f"/{REPO}/resolve/(?P<revision>[^/]+)/(?P<path>.+)", "resolve"),
    )

    def log_message(self, *_):
        pass

    def answer(self):
        self.hub, url = self.server, urlsplit(self.path)
        self.query = {key: values[0] for key, values in parse_qs(url.query).items()}
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.hub.received += len(self.body)
        line = f"{self.command} {unquote(self.path)}"
        fault = self.fault_for(line)
        if fault and fault.action:
            fault.action()
        if not fault or not fault.status or fault.applied:
            status, body, headers = self.route(unquote(url.path))
        if fault and fault.status:
            status, body, headers = fault.status, fault.body, fault.headers
        data = body if isinstance(body, bytes | memoryview) else json.dumps(body).encode()
        self.hub.log.append((line, 0 if self.command == "HEAD" else len(data)))
        with suppress(ConnectionError):
            self.send_response(status)
            for key, value in {
                "Content-Type": "application/json",
                "Content-Length": len(data),
                **headers,
            }.items():
                self.send_header(key, str(value))
            self.end_headers()
            if self.command != "HEAD":
                self.wfile.write(data)

    do_GET = do_HEAD = do_POST = do_PUT = answer

    def fault_for(self, line):
        with self.hub.lock:
            for fault in self.hub.faults:
                if fault.times and re.search(fault.pattern, line):
                    fault.skip -= 1
                    if fault.skip < 0:
                        fault.times -= 1
                        return fault
        return None

    def route(self, path):
        for methods, pattern, name in self.ROUTES:
            if self.command in methods and (match := re.fullmatch(pattern, path)):
                try:
                    with self.hub.lock:
                        reply = getattr(self, name)(**match.groupdict())
                except Refusal as refusal:
                    return refusal.reply
                return reply if isinstance(reply, tuple) else (200, reply, {})
        return Refusal(404).reply

    @property
    def signed_in(self):
        return self.headers.get("Authorization") == f"Bearer {TOKEN}"

    def find(self, name, revision=None, write=False):
        repo = self.hub.repos.get(name)
        if not repo or (repo.private and not self.signed_in):
            raise Refusal(404, "RepoNotFound")
        if write and not (self.signed_in and (repo.writable or "create_pr" in self.query)):
            raise Refusal(403)
        commit = repo.head if revision in (None, "main") else revision
        if commit not in repo.commits:
            raise Refusal(404, "RevisionNotFound")
        return repo, commit

    def paged(self, items):
        start = int(self.query.get("cursor", 0))
        following = (
            f"{self.hub.url}{urlsplit(self.path).path}?{urlencode(self.query | {'cursor': start + PAGE})}"
        )
        return (
            200,
            items[start : start + PAGE],
            {"Link": f'<{following}>; rel="next"'} if items[start + PAGE :] else {},
        )

    def create(self):
        request = json.loads(self.body)
        name = f"{request['organization']}/{request['name']}"
        if not self.signed_in:
            raise Refusal(401)
        exists = name in self.hub.repos
        if not exists:
            self.hub.put(
                name, {".gitattributes": "*.gguf lfs\n"}, private=request.get("visibility") == "private"
            )
        return 409 if exists else 200, {"url": f"{self.hub.url}/{name}"}, {}

    def validate_yaml(self):
        licence = re.search("^license: (.*)", json.loads(self.body)["content"], re.MULTILINE)
        if licence and licence[1] not in LICENCES:
            return 400, {"errors": [{"message": f'"license" must be one of [{", ".join(LICENCES)}]'}]}, {}
        return {}

    def list_models(self):
        names = [name for name in sorted(self.hub.repos) if name.startswith(f"{self.query['author']}/")]
        has_gguf = {
            name: any(path.endswith(".gguf") for path in self.hub.repos[name].files) for name in names
        }
        names = [name for name in names if has_gguf[name] or self.query.get("filter") != "gguf"]
        return self.paged(
            [
                {"id": name, "private": self.hub.repos[name].private, "tags": ["gguf"] * has_gguf[name]}
                for name in names
            ]
        )

    def info(self, name, revision):
        repo, commit = self.find(name, revision)
        return {"id": name, "sha": commit, "private": repo.private, "gated": repo.gated and "manual"}

    def tree(self, name, revision):
        repo, commit = self.find(name, revision)
        entries = []
        for path, blob in repo.commits[commit].items():
            size = len(self.hub.blobs[blob])
            lfs = (
                {"lfs": {"oid": blob, "size": size, "pointerSize": 134}}
                if path.endswith(LFS_SUFFIXES)
                else {}
            )
            entries.append(
                {"type": "file", "path": path, "size": size, "oid": self.hub.oid(path, blob), **lfs}
            )
        return entries

    def refs(self, name):
        branch = {"name": "main", "ref": "refs/heads/main", "targetCommit": self.find(name)[1]}
        return {"branches": [branch], "tags": [], "converts": []}

    def auth_check(self, name, write):
        self.find(name, write=bool(write))
        return {}

    def discussions(self, name):
        common = {"createdAt": "2026-01-01T00:00:00.000Z", "status": "open", "isPullRequest": True}
        proposals = [
            {"title": title, "num": number, "repo": {"name": name, "type": "model"}, **common}
            for number, (title, _) in enumerate(self.find(name)[0].proposals, 1)
            if title
        ]
        return {"count": len(proposals), "start": 0, "discussions": proposals}

    def preupload(self, name):
        repo, _ = self.find(name, write=True)
        ignored = self.hub.read(name, ".gitignore").decode().split() if ".gitignore" in repo.files else []
        paths = [file["path"] for file in json.loads(self.body)["files"]]
        return {
            "files": [
                {
                    "path": path,
                    "uploadMode": "lfs" if path.endswith(LFS_SUFFIXES) else "regular",
                    "shouldIgnore": any(fnmatch(path, pattern) for pattern in ignored),
                    "oid": self.hub.oid(path, repo.files[path]) if path in repo.files else None,
                }
                for path in paths
            ]
        }

    def lfs_batch(self, name):
        objects = json.loads(self.body)["objects"]
        for item in objects:
            if item["oid"] not in self.hub.blobs:
                item["actions"] = {"upload": {"href": f"{self.hub.url}/lfs/{item['oid']}"}}
        return {"objects": objects}

    def lfs_put(self, oid):
        if self.hub.store(self.body) != oid:
            raise Refusal(400)
        return {}

    def xet_token(self, name, right):
        self.find(name, write=right == "write")
        expiry = int(time.time()) + 3600
        headers = {
            "X-Xet-Access-Token": right,
            "X-Xet-Token-Expiration": expiry,
            "X-Xet-Cas-Url": self.hub.xet_url,
        }
        return 200, {"accessToken": right, "exp": expiry, "casUrl": self.hub.xet_url}, headers

    def xet_put(self, xorb):
        self.hub.xorbs[xorb] = loopback_xet.chunks_of(self.body)
        return {"was_inserted": True}

    def xet_shard(self):
        for data in loopback_xet.files_in(self.body, self.hub.xorbs):
            self.hub.store(data)
        return {"result": 1}

    def xet_reconstruction(self, blob):
        size = len(self.hub.blobs[blob])
        start, stop = self.wanted_range(size) or (0, size)
        if start >= size:
            raise Refusal(416)
        return loopback_xet.reconstruction(blob, size, start, stop, f"{self.hub.xet_url}/data/{blob}")

    def xet_get(self, blob):
        return self.ranged(loopback_xet.as_xorb(self.hub.blobs[blob]), {})

    def change_proposal(self, name, number, change):
        repo, place = self.find(name, write=True)[0], int(number) - 1
        commit = repo.proposals[place][1]
        if change == "merge":
            repo.head = commit
        # One that is merged or closed has no title here.
        title = json.loads(self.body or "{}").get("title")
        repo.proposals[place] = (title, commit)
        event = {"id": "1", "createdAt": "2026-01-01T00:00:00.000Z"}
        return {
            "newTitle": event | {"type": "title-change", "data": {"from": "", "to": title}},
            "newStatus": event | {"type": "status-change", "data": {"status": "closed"}},
        }

    def commit(self, name, number):
        repo, _ = self.find(name, write=True)
        header, *lines = map(json.loads, self.body.splitlines())
        if len(lines) > MOST_FILES:
            raise Refusal(504)
        if header["value"].get("parentCommit", repo.head) != repo.head:
            raise Refusal(412)
        changes = {}
        for kind, value in ((line["key"], line["value"]) for line in lines):
            if kind == "file":
                changes[value["path"]] = self.hub.store(base64.b64decode(value["content"]))
            elif kind == "lfsFile" and value["oid"] in self.hub.blobs:
                changes[value["path"]] = value["oid"]
            elif kind == "deletedFile" and value["path"] in repo.files:
                changes[value["path"]] = None
            else:
                raise Refusal(404, "EntryNotFound")
        title, parent = repo.proposals[int(number) - 1] if number else (None, None)
        commit = self.hub.commit(repo, changes, parent)
        reply = {"commitOid": commit, "commitUrl": f"{self.hub.url}/{name}/commit/{commit}"}
        if number:
            repo.proposals[int(number) - 1] = (title, commit)
            return reply
        if "create_pr" in self.query:
            repo.proposals.append((header["value"]["summary"], commit))
            return reply | {"pullRequestUrl": f"{self.hub.url}/{name}/discussions/{len(repo.proposals)}"}
        repo.head = commit
        return reply

    def resolve(self, name, revision, path):
        repo, commit = self.find(name, revision)
        if repo.locked:
            raise Refusal(403, "GatedRepo")
        if path not in repo.commits[commit]:
            raise Refusal(404, "EntryNotFound")
        blob = repo.commits[commit][path]
        data = memoryview(self.hub.blobs[blob])
        headers = {"X-Repo-Commit": commit, "ETag": f'"{self.hub.oid(path, blob)}"', "Accept-Ranges": "bytes"}
        if path.endswith(LFS_SUFFIXES):
            token = f"{self.hub.url}/api/models/{name}/xet-read-token/{commit}"
            headers |= {"X-Xet-Hash": blob, "X-Xet-Refresh-Route": token}
        return self.ranged(data, headers)

    def wanted_range(self, size):
        wanted = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))
        return wanted and (int(wanted[1]), min(int(wanted[2] or size) + 1, size))

    def ranged(self, data, headers):
        if not (wanted := self.wanted_range(len(data))):
            return 200, data, headers
        start, stop = wanted
        return 206, data[start:stop], headers | {"Content-Range": f"bytes {start}-{stop - 1}/{len(data)}"}
