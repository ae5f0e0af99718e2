"""A Hub on loopback, with a second origin behind signed URLs, as huggingface_hub expects them.

    with Hub(latency=0.03, rate=5e6) as hub:
        hub.publish("owner/name", folder)
        run(["hf", "download", "owner/name"], env=hub.environment(home))

A test makes it misbehave through `script`, and reads what was asked in `requests`.
"""

import contextlib
import hashlib
import json
import re
import socket
import sys
import threading
import time
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qs, quote, unquote

LARGE_FILES = (".safetensors", ".bin", ".gguf")  # Kept in Git LFS, and so served by the storage.
PIECE = 64 << 10


class Blob:
    """The bytes of a file, which are read from the disk as they are needed if it is a path."""

    def __init__(self, content):
        self.content = content
        self.size = content.stat().st_size if isinstance(content, Path) else len(content)
        sha256, git = hashlib.sha256(), hashlib.sha1(b"blob %d\0" % self.size)
        for start in range(0, self.size, 16 << 20):
            for digest in (sha256, git):
                digest.update(self[start : start + (16 << 20)])
        self.sha256, self.git_id = sha256.hexdigest(), git.hexdigest()

    def __getitem__(self, span):
        if not isinstance(self.content, Path):
            return self.content[span]
        with open(self.content, "rb") as file:
            file.seek(span.start or 0)
            return file.read((self.size if span.stop is None else span.stop) - (span.start or 0))

    def content_id(self, path):
        return self.sha256 if path.endswith(LARGE_FILES) else self.git_id


@dataclass
class Request:
    kind: str  # pin, list, resolve (a HEAD), read, or other
    at_storage: bool
    method: str
    target: str
    headers: dict  # By name in lower case.
    time: float = field(default_factory=time.monotonic)
    sent: int = 0  # Bytes of the body.

    @property
    def file(self):
        return unquote(self.target.partition("?")[0].rpartition("/")[2])

    @property
    def span(self):
        """The first and last byte asked for."""
        found = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("range", ""))
        return found and (int(found[1]), int(found[2] or sys.maxsize))


@dataclass
class Reply:
    status: int = 200
    headers: dict = field(default_factory=dict)
    body: bytes = b""
    cut_after: int | None = None  # Closes the connection after so many bytes of the body.
    silent: bool = False  # Never answers.
    held_until: threading.Event | None = None  # Other requests are answered meanwhile.
    chunked: bool = False


def refusal(status, code=None, message=None):
    headers = {"X-Error-Code": code, "X-Error-Message": message}
    return Reply(status, {name: value for name, value in headers.items() if value}, b"{}")


def redirect(location, status=302):
    return Reply(status, {"Location": location})


def as_json(value):
    return Reply(200, {"Content-Type": "application/json"}, json.dumps(value).encode())


def serve(request, blob, headers):
    if request.method == "HEAD":
        return Reply(200, headers | {"Content-Length": blob.size})
    if not request.span:
        return Reply(200, headers, blob[:])
    first, last = request.span[0], min(request.span[1], blob.size - 1)
    if first > last:
        return Reply(416, {"Content-Range": f"bytes */{blob.size}"})
    content_range = {"Content-Range": f"bytes {first}-{last}/{blob.size}"}
    return Reply(206, headers | content_range, blob[first : last + 1])


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        with self.server.hub.counting_connection(self.connection), contextlib.suppress(OSError):
            super().handle()

    def do_GET(self):
        hub = self.server.hub
        headers = {name.lower(): value for name, value in self.headers.items()}
        at_storage = self.server is hub.storage_server
        kind = hub.kind_of(self.command, self.path)
        request = Request(kind, at_storage, self.command, self.path, headers)
        with hub.lock:
            hub.requests.append(request)
            reply = hub.answer(request)
            reply = hub.script(request, reply) or reply
        time.sleep(hub.latency)
        if reply.held_until:
            reply.held_until.wait()
        if reply.silent:
            self.rfile.read()
        else:
            self.send_reply(request, reply)
        self.close_connection |= reply.silent or reply.cut_after is not None

    do_HEAD = do_GET

    def send_reply(self, request, reply):
        self.send_response_only(reply.status)
        framing, body = {"Content-Length": len(reply.body)}, reply.body
        if reply.chunked:
            framing = {"Transfer-Encoding": "chunked"}
            body = b"%x\r\n%b\r\n0\r\n\r\n" % (len(body), body)
        for name, value in (framing | reply.headers).items():
            self.send_header(name, str(value))
        self.end_headers()
        body = memoryview(b"" if self.command == "HEAD" else body)[: reply.cut_after]
        start, rate = time.monotonic(), self.server.hub.rate
        for done in range(0, len(body), PIECE):
            piece = body[done : done + PIECE]
            request.sent += len(piece)
            if rate:
                time.sleep(max(0, start + request.sent / rate - time.monotonic()))
            self.wfile.write(piece)


class Server(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self, hub):
        super().__init__(("127.0.0.1", 0), Handler)
        self.hub = hub
        if hub.tls:
            self.socket = hub.tls.wrap_socket(self.socket, server_side=True)
        self.url = f"{'https' if hub.tls else 'http'}://127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()


class Hub:
    """`latency` is in seconds a request, and `rate` in bytes a second on each connection.

    A `mirror` serves every file itself. `prefix` is the endpoint's own path.
    """

    def __init__(self, latency=0.0, rate=None, mirror=False, prefix="", page_size=1000, tls=None):
        self.latency, self.rate, self.mirror = latency, rate, mirror
        self.prefix, self.page_size, self.tls = prefix, page_size, tls
        # It may change the reply, or return another. It runs under the lock, so it must not wait.
        self.script = lambda request, reply: None
        self.requests = []
        self.signature = "signature-1"  # Changing it makes the URLs that were given out expire.
        self.revisions = {}  # (repository, name or commit): commit
        self.commits = {}  # commit: {path: Blob}
        self.blobs = {}  # What the storage has, by path.
        self.lock = threading.RLock()
        self.connections = set()
        self.most_connections = self.connections_made = 0
        self.hub_server, self.storage_server = Server(self), Server(self)
        self.endpoint = self.hub_server.url + prefix
        self.storage = self.storage_server.url

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for server in (self.hub_server, self.storage_server):
            server.shutdown()
            server.server_close()
        for connection in list(self.connections):
            with contextlib.suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)

    def environment(self, home):
        """Variables under which a client knows of no other Hub, token, cache or proxy."""
        return {
            "HF_ENDPOINT": self.endpoint,
            "HF_HOME": str(home),
            "HF_HUB_CACHE": f"{home}/hub",
            "HF_TOKEN_PATH": f"{home}/token",
            "HF_TOKEN": "",
            "HF_HUB_OFFLINE": "",
            "HF_HUB_DOWNLOAD_TIMEOUT": "60",
            "no_proxy": "*",
        }

    def publish(self, repository, files, revision="main"):
        """`files` is a folder, or bytes by path. Returns the commit."""
        if isinstance(files, Path):
            files = {str(p.relative_to(files)): p for p in files.rglob("*") if p.is_file()}
        blobs = {path: Blob(content) for path, content in sorted(files.items())}
        summary = json.dumps({path: blob.sha256 for path, blob in blobs.items()})
        commit = hashlib.sha1(summary.encode()).hexdigest()
        self.commits[commit] = blobs
        self.revisions |= {(repository, revision): commit, (repository, commit): commit}
        self.blobs |= {f"/signed/{blob.sha256}/{path}": blob for path, blob in blobs.items()}
        return commit

    def put(self, path, content):
        """Serves one file that is in no repository. Returns its URL."""
        self.blobs[f"/files/{path}"] = Blob(content)
        return f"{self.storage}/files/{quote(path)}"

    def asked(self, kind, file=None):
        return [r for r in self.requests if r.kind == kind and file in (None, r.file)]

    @contextlib.contextmanager
    def counting_connection(self, connection):
        with self.lock:
            self.connections.add(connection)
            self.connections_made += 1
            self.most_connections = max(self.most_connections, len(self.connections))
        try:
            yield
        finally:
            self.connections.discard(connection)

    @staticmethod
    def kind_of(method, target):
        if found := re.search(r"/api/models/[^/]+/[^/]+/(revision|tree)/", target):
            return "pin" if found[1] == "revision" else "list"
        if re.search(r"/resolve/|^/signed/|^/files/", target):
            return "resolve" if method == "HEAD" else "read"
        return "other"

    def answer(self, request):
        path, _, query = request.target.partition("?")
        query = {name: values[0] for name, values in parse_qs(query).items()}
        if request.at_storage:
            return self.answer_from_storage(request, unquote(path), query)
        pattern = r"(?:/api/models)?/([^/]+/[^/]+)/(revision|tree|resolve)/([^/]+)/?(.*)"
        found = re.fullmatch(re.escape(self.prefix) + pattern, path)
        if not found:
            return refusal(404)
        repository, action, revision, file = map(unquote, found.groups())
        if all(repository != known for known, _ in self.revisions):
            return refusal(404 if "authorization" in request.headers else 401, "RepoNotFound")
        commit = self.revisions.get((repository, revision))
        if not commit:
            return refusal(404, "RevisionNotFound")
        if action == "revision":
            siblings = [{"rfilename": name} for name in self.commits[commit]]
            return as_json({"id": repository, "sha": commit, "siblings": siblings})
        if action == "tree":
            return self.list_page(commit, path, int(query.get("cursor", 0)))
        return self.resolve(request, commit, file)

    def list_page(self, commit, path, start):
        blobs = self.commits[commit]
        folders = {str(above) for name in blobs for above in Path(name).parents} - {"."}
        entries = [{"type": "directory", "path": f, "size": 0, "oid": commit} for f in folders]
        for name, blob in blobs.items():
            entry = {"type": "file", "path": name, "size": blob.size, "oid": blob.git_id}
            if name.endswith(LARGE_FILES):
                lfs = {"oid": blob.sha256, "size": blob.size, "pointerSize": 130}
                entry |= {"oid": "0" * 40, "lfs": lfs}
            entries.append(entry)
        end = start + self.page_size
        reply = as_json(entries[start:end])
        if end < len(entries):
            link = f"{self.hub_server.url}{path}?recursive=true&cursor={end}"
            reply.headers["Link"] = f'<{link}>; rel="next"'
        return reply

    def resolve(self, request, commit, path):
        blob = self.commits[commit].get(path)
        if not blob:
            return refusal(404, "EntryNotFound")
        tag = f'"{blob.content_id(path)}"'
        if self.mirror or not path.endswith(LARGE_FILES):
            headers = {"X-Repo-Commit": commit, "ETag": tag} if request.method == "HEAD" else {}
            return serve(request, blob, headers)
        signed = f"{self.storage}/signed/{blob.sha256}/{quote(path)}?key={self.signature}"
        reply = redirect(signed)
        reply.headers |= {"X-Repo-Commit": commit, "X-Linked-Etag": tag, "X-Linked-Size": blob.size}
        return reply

    def answer_from_storage(self, request, path, query):
        if path.startswith("/signed/") and (
            request.method == "HEAD" or query.get("key") != self.signature
        ):
            return refusal(403)
        blob = self.blobs.get(path)
        return serve(request, blob, {"ETag": f'"{blob.sha256}"'}) if blob else refusal(404)
