"""Enough of the Hub's HTTP interface, on the loopback address, to push to and load from."""

import base64
import hashlib
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

COMMIT = "a" * 40


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def reply(self, body, status=200, **headers):
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in {"Content_Length": len(body), "X_Repo_Commit": COMMIT, **headers}.items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def entries(self, repo):
        files = self.server.repos[repo].items()
        return [
            {"type": "file", "path": name, "size": len(data), "oid": hashlib.sha1(data).hexdigest()}
            for name, data in files
        ]

    def do_GET(self):
        path = unquote(urlsplit(self.path).path)
        repo, rest = re.match(r"(?:/api)?(?:/models|/datasets)?/([^/]+/?[^/]*)(.*)", path).groups()
        files = self.server.repos.get(repo)
        if files is None or (repo in self.server.private and not self.headers.get("Authorization")):
            return self.reply({}, 404, X_Error_Code="RepoNotFound")
        if rest.startswith("/resolve/") and (data := files.get(rest.split("/", 3)[3])) is not None:
            first, last = re.match(r"bytes=(\d+)-(\d*)", self.headers.get("Range", "bytes=0-")).groups()
            part = data[int(first) : int(last or len(data)) + 1]
            return self.reply(part, 206 if "Range" in self.headers else 200, ETag=hashlib.sha1(data).hexdigest())
        if re.fullmatch(r"/tree/\w+/?", rest):
            return self.reply(self.entries(repo))
        if rest.startswith(("/tree/", "/resolve/")):
            return self.reply({}, 404, X_Error_Code="EntryNotFound")
        names = [{"rfilename": name} for name in files]
        return self.reply({"id": repo, "sha": COMMIT, "private": repo in self.server.private, "siblings": names})

    do_HEAD = do_GET

    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        repo, here = "/".join(self.path.split("/")[3:5]), f"http://{self.headers['Host']}"
        self.server.tokens.add(self.headers.get("Authorization"))
        if self.path.endswith("/repos/create"):
            request = json.loads(body)
            repo = f"{request.get('organization') or 'me'}/{request['name']}"
            if repo not in self.server.repos and (request.get("private") or request.get("visibility") == "private"):
                self.server.private.add(repo)
            self.server.repos.setdefault(repo, {})
            return self.reply({"url": f"{here}/{repo}"})
        if "/preupload/" in self.path:
            files = json.loads(body)["files"]
            return self.reply(
                {"files": [{"path": f["path"], "uploadMode": "regular", "shouldIgnore": False} for f in files]}
            )
        if "/paths-info/" in self.path:
            return self.reply([entry for entry in self.entries(repo) if entry["path"] in unquote(body.decode())])
        if "/commit/" in self.path:
            if self.server.failures:
                self.server.failures -= 1
                return self.reply({"error": "Not now"}, 400)
            for line in map(json.loads, body.splitlines()):
                if line["key"] == "file":
                    self.server.repos[repo][line["value"]["path"]] = base64.b64decode(line["value"]["content"])
        return self.reply({"commitUrl": f"{here}/{repo}/commit/{COMMIT}", "commitOid": COMMIT})


@contextmanager
def stand_in_hub(home):
    """Yields the server, whose `repos` maps ids to files, and the environment that points a process at it."""
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.repos, server.tokens, server.private, server.failures = {}, set(), set(), 0
    threading.Thread(target=server.serve_forever, daemon=True).start()
    address = f"http://127.0.0.1:{server.server_port}"
    variables = {"HF_ENDPOINT": address, "HF_HOME": home, "HF_HUB_OFFLINE": 0, "HF_HUB_DISABLE_XET": 1}
    try:
        yield server, variables | {"HF_UPDATE_DOWNLOAD_COUNTS": 0, "HF_HUB_DISABLE_TELEMETRY": 1}
    finally:
        server.shutdown()
        server.server_close()
