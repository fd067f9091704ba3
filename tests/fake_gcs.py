"""A Cloud Storage bucket on loopback, for gcsfs, google-cloud-storage and tensorstore.

    with fake_gcs.serve() as store:
        subprocess.run([..., f"--workdir={store.url}/run"], env=os.environ | store.environment)
        assert "run/config.json" in store.objects

As in the real one, an object appears whole or not at all, cannot be appended to, and has generations that a request
may set conditions on. No client may be given a gs:// path without `store.environment`.
"""

import base64
import contextlib
import functools
import hashlib
import http.server
import itertools
import json
import re
import sys
import threading
import urllib.parse
import urllib.request

import fsspec.config
import google_crc32c

BUCKET = "bucket"
_numbers = itertools.count(1_700_000_000_000_000)


class Store:
    """`objects` maps names to bytes, and `writes` lists the names written, in order.

    A test may set `before(method, name)` and `after(method, name)`, which are called around each write or deletion.
    A status that either returns is sent in place of the reply: the request then has no effect, or its reply is lost.
    """

    url = f"gs://{BUCKET}"

    def __init__(self, address):
        self.objects, self.writes = {}, []
        self.before = self.after = lambda method, name: None
        self._address, self._generations, self._uploads, self._lock = address, {}, {}, threading.Lock()
        self.environment = {
            "STORAGE_EMULATOR_HOST": f"http://{address}",
            "TENSORSTORE_GCS_HTTP_URL": f"http://{address}",
            "TENSORSTORE_GCS_BACKEND": "gcs",
            "GOOGLE_AUTH_TOKEN_FOR_TESTING": "fake",
            # A search for credentials fails at this absent file. So Orbax cannot make its gRPC client, which knows no
            # emulator, and gcsfs goes on anonymously.
            "GOOGLE_APPLICATION_CREDENTIALS": "/dev/null/absent.json",
            "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false",
            "GCSFS_NO_TELEMETRY": "true",
            "FSSPEC_GCS": '{"token": "anon"}',
            "EPATH_USE_TF": "false",
            "NO_GCE_CHECK": "true",
            **dict.fromkeys(("GCE_METADATA_HOST", "GCE_METADATA_ROOT", "GCE_METADATA_IP"), address),
        }
        if urllib.request.getproxies():
            self.environment |= dict.fromkeys(("no_proxy", "NO_PROXY"), "127.0.0.1,localhost")

    def answer(self, method, target, headers, body):
        """The status, content and headers of the reply."""
        url = urllib.parse.urlsplit(target)
        query = dict(urllib.parse.parse_qsl(url.query))
        match = re.fullmatch(rf"(/upload|/download)?/storage/v1/b/{BUCKET}(/o)?/?(.*)", url.path)
        if not match or (match[3] and not match[2]):
            return _error(404, "The specified bucket does not exist.")
        name = urllib.parse.unquote(match[3])
        if match[1] == "/upload":
            return self._upload(method, query, headers, body)
        if method == "POST" and (copy := re.fullmatch(rf"(.*)/rewriteTo/b/{BUCKET}/o/(.*)", name)):
            status, made, _ = self._change("POST", copy[2], query, self.objects[copy[1]])
            return status, {"done": True, "totalBytesRewritten": 0, "objectSize": 0, "resource": made}, {}
        if method == "DELETE":
            return self._change("DELETE", name, query, None)
        if method != "GET":
            return _error(400, f"The fake store has no {method} {url.path}")
        with self._lock:
            if not match[2]:
                return 200, {"kind": "storage#bucket", "name": BUCKET, "locationType": "region"}, {}
            return self._get(name, query, headers) if name else self._list(query)

    def _generation(self, name):
        """An object that a test has put in `objects` itself gets a new generation too."""
        if name not in self.objects:
            return 0
        if self._generations.get(name, (None,))[0] is not self.objects[name]:
            self._generations[name] = self.objects[name], next(_numbers)
        return self._generations[name][1]

    def _describe(self, name):
        data = self.objects[name]
        return {
            "kind": "storage#object",
            "bucket": BUCKET,
            "name": name,
            "size": str(len(data)),
            "generation": str(self._generation(name)),
            "metageneration": "1",
            "md5Hash": base64.b64encode(hashlib.md5(data).digest()).decode(),
            "crc32c": base64.b64encode(google_crc32c.value(data).to_bytes(4)).decode(),
            **dict.fromkeys(("timeCreated", "updated"), "2026-01-01T00:00:00.000Z"),
        }

    def _list(self, query):
        prefix, items, folders = query.get("prefix", ""), [], set()
        for name in sorted(self.objects):
            if name.startswith(prefix) and query.get("startOffset", "") <= name < query.get("endOffset", "\U0010ffff"):
                head, slash, _ = name.removeprefix(prefix).partition("/")
                if slash and query.get("delimiter"):
                    folders.add(f"{prefix}{head}/")
                else:
                    items.append(self._describe(name))
        return 200, {"kind": "storage#objects", "items": items, "prefixes": sorted(folders)}, {}

    def _get(self, name, query, headers):
        generation = str(self._generation(name))
        if name not in self.objects or query.get("generation", generation) != generation:
            return _error(404, f"No such object: {BUCKET}/{name}")
        if query.get("ifGenerationMatch", generation) != generation:
            return _error(412, "A precondition did not hold.")
        if query.get("ifGenerationNotMatch") == generation:
            return 304, b"", {}
        if query.get("alt") != "media":
            return 200, self._describe(name), {}
        data = self.objects[name]
        reply = {"x-goog-generation": generation, "x-goog-metageneration": "1"}
        if not (span := re.fullmatch(r"bytes=(\d*)-(\d*)", headers.get("Range", ""))):
            return 200, data, reply | {"x-goog-hash": f"crc32c={self._describe(name)['crc32c']}"}
        start = int(span[1]) if span[1] else max(len(data) - int(span[2]), 0)
        part = data[start : int(span[2]) + 1 if span[1] and span[2] else None]
        if not part:
            return _error(416, "The requested range cannot be satisfied.")
        return 206, part, reply | {"Content-Range": f"bytes {start}-{start + len(part) - 1}/{len(data)}"}

    def _upload(self, method, query, headers, body):
        if "upload_id" in query:
            return self._continue_upload(method, query["upload_id"], headers, body)
        if query["uploadType"] == "resumable":
            upload = str(next(_numbers))
            self._uploads[upload] = query.get("name") or json.loads(body)["name"], query, bytearray()
            place = f"http://{self._address}/upload/storage/v1/b/{BUCKET}/o?uploadType=resumable&upload_id={upload}"
            return 200, b"", {"Location": place}
        if query["uploadType"] == "media":
            return self._change("POST", query["name"], query, body)
        boundary = b"--" + headers.get_param("boundary").encode()
        newline = b"\r\n" if body.startswith(boundary + b"\r") else b"\n"
        metadata, data = (part.split(newline * 2, 1)[1].removesuffix(newline) for part in body.split(boundary)[1:3])
        return self._change("POST", json.loads(metadata)["name"], query, data)

    def _continue_upload(self, method, upload, headers, body):
        if method == "DELETE":
            del self._uploads[upload]
            return 499, b"", {}
        name, query, data = self._uploads[upload]
        span = re.fullmatch(r"bytes (?:(\d+)-\d+|\*)/(\d+|\*)", headers.get("Content-Range", "bytes */0"))
        data[int(span[1] or len(data)) :] = body
        if span[2] != str(len(data)):
            return 308, b"", {"Range": f"bytes=0-{len(data) - 1}"} if data else {}
        return self._change("POST", name, query, bytes(data))

    def _change(self, method, name, query, data):
        if status := self.before(method, name):
            return _error(status, "Refused by the test.")
        with self._lock:
            generation = str(self._generation(name))
            if data is None and name not in self.objects:
                return _error(404, f"No such object: {BUCKET}/{name}")
            if query.get("ifGenerationMatch", generation) != generation:
                return _error(412, "A precondition did not hold.")
            self._generations.pop(name, None)
            if data is None:
                del self.objects[name]
                reply = 204, b"", {}
            else:
                self.objects[name] = data
                self.writes.append(name)
                reply = 200, self._describe(name), {}
        return _error(status, "Lost by the test.") if (status := self.after(method, name)) else reply


def _error(status, message):
    return status, {"error": {"code": status, "message": message, "errors": [{"message": message}]}}, {}


class _Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def reply(self):
        length = int(self.headers.get("Content-Length", 0))
        body = self.rfile.read(length)
        if len(body) < length:  # The client was killed.
            self.close_connection = True
            return
        status, content, headers = self.server.store.answer(self.command, self.path, self.headers, body)
        if isinstance(content, dict):
            content, headers = json.dumps(content).encode(), headers | {"Content-Type": "application/json"}
        self.send_response(status)
        for name, value in (headers | {"Content-Length": str(len(content))}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(content)

    do_GET = do_POST = do_PUT = do_PATCH = do_DELETE = reply

    def handle(self):
        with contextlib.suppress(ConnectionError):
            super().handle()

    def log_message(self, *arguments):
        pass


class _Server(http.server.ThreadingHTTPServer):
    request_queue_size = 128
    store = None


@functools.cache
def _server():
    """One for the life of the process, because clients remember the address that they first saw."""
    server = _Server(("127.0.0.1", 0), _Handler)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    return server


@contextlib.contextmanager
def serve():
    """An empty bucket. A process has one at a time."""
    # Both libraries read the environment at import, which in this process may have been before it was set.
    fsspec.config.conf.setdefault("gcs", {})["token"] = "anon"
    assert "gcsfs" not in sys.modules or sys.modules["gcsfs"].GCSFileSystem.__module__ == "gcsfs.core", "gRPC is on"
    server = _server()
    server.store = Store(f"127.0.0.1:{server.server_port}")
    yield server.store
