"""Enough of Cloud Storage's JSON API for gcsfs, TensorStore and Google's client, on loopback.

Like a real bucket, it has no folders, no appending and no renaming of folders.
"""

import base64
import contextlib
import http.server
import itertools
import json
import os
import re
import threading
import urllib.parse

import google_crc32c

NAME = "bucket"


@contextlib.contextmanager
def serving():
    """Gives the objects by name, and an environment in which every client talks only to them."""
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.objects, server.versions, server.uploads = {}, {}, {}
        server.counter, server.lock = itertools.count(1), threading.Lock()
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, daemon=True).start()
        settings = {
            "STORAGE_EMULATOR_HOST": server.url,
            "TENSORSTORE_GCS_HTTP_URL": server.url,
            "TENSORSTORE_GCS_HTTP_VERSION": "1.1",
            "TENSORSTORE_GCS_BACKEND": "gcs",
            "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false",
            "EPATH_USE_TF": "false",
            # No client may find real credentials, or ask a metadata server for some.
            "GOOGLE_AUTH_TOKEN_FOR_TESTING": "none",
            "GOOGLE_APPLICATION_CREDENTIALS": os.devnull,
            "FSSPEC_GCS_TOKEN": "anon",
            "NO_GCE_CHECK": "true",
            "no_proxy": "127.0.0.1",
        }
        try:
            yield server.objects, {**os.environ, **settings}
        finally:
            server.shutdown()


class _Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        with contextlib.suppress(ConnectionError):  # a client may exit with its connection open
            super().handle()

    def do_GET(self):
        url = urllib.parse.urlsplit(self.path)
        self.query = dict(urllib.parse.parse_qsl(url.query))
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        with self.server.lock:
            status, content, *headers = self._route(url.path, body)
        content = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        for name, value in [*headers, ("Content-Length", len(content))]:
            self.send_header(name, value)
        with contextlib.suppress(ConnectionError):  # TensorStore hangs up on requests it cancels
            self.end_headers()
            self.wfile.write(content)

    do_POST = do_PUT = do_DELETE = do_GET

    def log_message(self, *_):
        pass

    def _route(self, path, body):
        if path.startswith("/batch/"):
            return self._delete_many(body)
        if failing := re.search(r"/b/status-(\d+)", path):  # a bucket that always answers so
            return _error(int(failing[1]))
        if not (found := re.search(f"/b/{NAME}(/o)?(?:/([^/]+))?(/.*/([^/]+))?$", path)):
            return _error(404)
        if path.startswith("/upload/"):
            return self._upload(body)
        if not found[2]:
            return (200, self._listing() if found[1] else {"name": NAME, "kind": "storage#bucket"})
        name, objects = urllib.parse.unquote(found[2]), self.server.objects
        if name not in objects:
            return _error(404)
        if not self._matches(name):
            return _error(412)
        if self.query.get("ifGenerationNotMatch") == self.server.versions[name]:
            return 304, b""
        if found[3]:
            content = objects.pop(name) if "/moveTo/" in found[3] else objects[name]
            _, copy = self._put(urllib.parse.unquote(found[4]), content)
            return 200, {**copy, "done": True, "resource": copy}
        if self.command == "DELETE":
            del objects[name]
            return 204, b""
        return self._read(name) if self.query.get("alt") == "media" else (200, self._about(name))

    def _read(self, name):
        content, version = self.server.objects[name], self.server.versions[name]
        headers = [("x-goog-generation", version)]
        if not (asked := re.fullmatch(r"bytes=(\d*)-(\d*)", self.headers.get("Range", ""))):
            return 200, content, *headers
        size = len(content)
        first = int(asked[1]) if asked[1] else max(size - int(asked[2]), 0)
        last = min(int(asked[2]), size - 1) if asked[1] and asked[2] else size - 1
        if first >= size:
            return _error(416)
        headers.append(("Content-Range", f"bytes {first}-{last}/{size}"))
        return 206, content[first : last + 1], *headers

    def _upload(self, body):
        kind, name = self.query.get("uploadType"), self.query.get("name")
        if kind == "resumable":
            self.server.uploads[number := str(next(self.server.counter))] = name
            return 200, {}, ("Location", f"{self.server.url}/upload/b/{NAME}/o?upload_id={number}")
        if "upload_id" in self.query:  # all are small enough for one chunk
            name = self.server.uploads.pop(self.query["upload_id"])
        if kind == "multipart":
            boundary = re.escape(self.headers.get_boundary().encode())
            parts = re.split(rb"(?:\r\n|\n)?--" + boundary, body)[1:3]
            about, body = (re.split(rb"\r\n\r\n|\n\n", part, maxsplit=1)[1] for part in parts)
            name = json.loads(about)["name"]
        return self._put(name, body) if self._matches(name) else _error(412)

    def _delete_many(self, body):
        names = re.findall(rf"DELETE /storage/v1/b/{NAME}/o/(\S+)", body.decode())
        gone = [self.server.objects.pop(urllib.parse.unquote(name), None) for name in names]
        parts = [f"--part\nHTTP/1.1 {404 if content is None else 204}\n" for content in gone]
        kind = ("Content-Type", "multipart/mixed; boundary=part")
        return 200, "".join([*parts, "--part--"]).encode(), kind

    def _listing(self):
        prefix, start = self.query.get("prefix", ""), self.query.get("startOffset", "")
        items, folders = [], set()
        for name in sorted(self.server.objects):
            if name.startswith(prefix) and start <= name < self.query.get("endOffset", "\uffff"):
                head, slash, _ = name.removeprefix(prefix).partition("/")
                if slash and self.query.get("delimiter"):
                    folders.add(prefix + head + slash)
                else:
                    items.append(self._about(name))
        return {"kind": "storage#objects", "items": items, "prefixes": sorted(folders)}

    def _matches(self, name):
        version = self.server.versions[name] if name in self.server.objects else "0"
        return self.query.get("ifGenerationMatch", version) == version

    def _put(self, name, content):
        self.server.objects[name] = content
        self.server.versions[name] = str(next(self.server.counter))
        return 200, self._about(name)

    def _about(self, name):
        content = self.server.objects[name]
        return {
            "kind": "storage#object",
            "bucket": NAME,
            "name": name,
            "size": str(len(content)),
            "generation": self.server.versions.setdefault(name, "1"),
            "crc32c": base64.b64encode(google_crc32c.Checksum(content).digest()).decode(),
        }


def _error(status):
    return status, {"error": {"code": status, "message": http.HTTPStatus(status).phrase}}
