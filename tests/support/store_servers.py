"""Object stores on loopback, whose requests a test can hold up or fail: moto's S3, and as much of GCS as gcsfs uses."""

import contextlib
import itertools
import json
import logging
import os
import re
import threading
import uuid

from moto.core import DEFAULT_ACCOUNT_ID
from moto.moto_server.werkzeug_app import DomainDispatcherApplication, create_backend_app
from moto.s3.models import s3_backends
from werkzeug import Request, Response
from werkzeug.serving import make_server


class StoreServer:
    def __init__(self):
        self.hook = None  # sees each request first, and may give a response in place of the store's

    @contextlib.contextmanager
    def serving(self):
        def application(environ, start):
            request, hook = Request(environ), self.hook
            response = hook(request) if hook else None
            if response is not None:
                request.get_data()
            return (response or self.respond(request))(environ, start)

        logging.getLogger("werkzeug").setLevel(logging.ERROR)
        server = make_server("127.0.0.1", 0, application, threaded=True)
        self.url = f"http://127.0.0.1:{server.port}"
        thread = threading.Thread(target=server.serve_forever)
        thread.start()
        try:
            yield self
        finally:
            server.shutdown()
            thread.join()
            server.server_close()


class S3(StoreServer):
    scheme = "s3"

    def __init__(self):
        super().__init__()
        self._moto = DomainDispatcherApplication(create_backend_app)
        self._backend = s3_backends[DEFAULT_ACCOUNT_ID]["aws"]

    def settings(self):
        return {
            "AWS_ENDPOINT_URL": self.url,
            "AWS_ACCESS_KEY_ID": "dummy",
            "AWS_SECRET_ACCESS_KEY": "dummy",
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
            "AWS_MAX_ATTEMPTS": "1",
            "NO_PROXY": "127.0.0.1",
        }

    def new_bucket(self):
        return self._backend.create_bucket(uuid.uuid4().hex, "us-east-1").name

    def reads(self, request):
        return request.method == "GET" and "Range" in request.headers

    def publishes(self, request):
        return (request.method, "uploadId" in request.args) in (("PUT", False), ("POST", True))

    def error(self, code, status):
        return Response(f"<Error><Code>{code}</Code><Message>{code}</Message></Error>", status)

    def respond(self, request):
        if request.method == "POST" and (wanted := request.headers.get("If-Match")):  # which moto does not check
            found = self._backend.get_object(*request.path[1:].split("/", 1))
            if found is None or found.etag != wanted:
                request.get_data()
                return self.error("PreconditionFailed", 412)
        return self._moto


class Gcs(StoreServer):
    scheme = "gs"

    def __init__(self):
        super().__init__()
        self._objects = {}  # by bucket and name: a generation and bytes
        self._uploads = {}
        self._generations = itertools.count(1)

    def settings(self):
        return {
            "STORAGE_EMULATOR_HOST": self.url,
            "FSSPEC_GS": json.dumps({"token": "anon", "endpoint_url": self.url}),
            "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false",  # which asks a gRPC service what kind of bucket it is
            "NO_GCE_CHECK": "true",
            "NO_PROXY": "127.0.0.1",
        }

    def new_bucket(self):
        return uuid.uuid4().hex

    def reads(self, request):
        return request.args.get("alt") == "media"

    def publishes(self, request):
        return not request.headers.get("Content-Range", "*").endswith("*")

    def respond(self, request):
        if request.path in self._uploads:
            return self._continue_upload(request)
        bucket, objects, name = re.fullmatch(r".*?/storage/v1/b/([^/]+)(/o)?/?(.*)", request.path).groups()
        if request.method == "POST":
            return self._start_upload(request, bucket)
        if not name:
            return _json(self._list(bucket, request.args.get("prefix", "")) if objects else {"name": bucket})
        if (bucket, name) not in self._objects:
            return Response(status=404)
        if request.method == "DELETE":
            del self._objects[bucket, name]
            return Response(status=204)
        if not self.reads(request):
            return _json(self._describe(bucket, name))
        first, last = map(int, re.findall(r"\d+", request.headers["Range"]))
        return Response(self._objects[bucket, name][1][first : last + 1], 206)

    def _describe(self, bucket, name):
        generation, content = self._objects[bucket, name]
        return {"bucket": bucket, "name": name, "size": str(len(content)), "generation": str(generation)}

    def _list(self, bucket, prefix):
        rests = [
            name[len(prefix) :] for home, name in list(self._objects) if home == bucket and name.startswith(prefix)
        ]
        return {
            "items": [self._describe(bucket, prefix + rest) for rest in rests if "/" not in rest],
            "prefixes": sorted({f"{prefix}{rest.partition('/')[0]}/" for rest in rests if "/" in rest}),
        }

    def _start_upload(self, request, bucket):
        condition = request.args.get("ifGenerationMatch")
        if request.args["uploadType"] == "multipart":
            sections = request.get_data().split(b"\n--" + request.mimetype_params["boundary"].encode())
            metadata, content = (section.split(b"\n\n", 1)[1] for section in sections[:2])
            return self._publish(bucket, json.loads(metadata)["name"], condition, content)
        path = f"/uploads/{uuid.uuid4().hex}"
        self._uploads[path] = (bucket, request.json["name"], condition, bytearray())
        return Response(headers={"Location": self.url + path})

    def _continue_upload(self, request):
        if request.method == "DELETE":
            del self._uploads[request.path]
            return Response(status=499)
        content = self._uploads[request.path][-1]
        content += request.get_data()
        if self.publishes(request):
            return self._publish(*self._uploads[request.path])
        return Response(status=308, headers={"Range": f"bytes=0-{len(content) - 1}"})

    def _publish(self, bucket, name, condition, content):
        if condition not in (None, str(self._objects.get((bucket, name), (0,))[0])):
            return Response(status=412)
        self._objects[bucket, name] = (next(self._generations), bytes(content))
        return _json(self._describe(bucket, name))


def _json(value):
    return Response(json.dumps(value), content_type="application/json")
