"""An S3 server on loopback: moto's, behind a front that counts what it sends and can be told to fail."""

import contextlib
import functools
import json
import logging
import os
import re
import threading
import uuid
from unittest import mock

import boto3
from moto.server import create_backend_app
from werkzeug.serving import make_server

_MACHINES_OWN = re.compile(r"(AWS|GOOGLE|CLOUDSDK|GCE|AZURE|AZURITE|IDENTITY|SSL_CERT)_.*|.*_(PROXY|CA_BUNDLE)", re.I)


def without_cloud_settings(endpoint):
    """This machine's environment without its credentials, proxies and CAs. `endpoint` is every metadata service."""
    host = endpoint.partition("://")[2]
    return {name: value for name, value in os.environ.items() if not _MACHINES_OWN.fullmatch(name)} | {
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_METADATA_ENDPOINT": endpoint,
        "GCE_METADATA_HOST": host,
        "GCE_METADATA_ROOT": host,
        "GCE_METADATA_IP": host,
        "AZURE_MSI_ENDPOINT": f"{endpoint}/metadata/identity/oauth2/token",
    }


class S3:
    def __init__(self, certificate=None):
        self._app = create_backend_app("s3")
        self._lock = threading.Lock()  # moto's objects are not safe to read from two threads
        self.server = make_server("127.0.0.1", 0, self._serve, threaded=True, ssl_context=certificate)
        self.endpoint = f"http{'s' if certificate else ''}://127.0.0.1:{self.server.server_port}"
        self.requests = []  # (method, path, query, bytes sent)
        self.intercept = lambda method, path, query: None  # may return a status to answer with instead, without a body
        self.authorizations = []
        self.region = None  # if set, requests that are signed for another are redirected, as AWS does
        self._trusted = certificate and certificate[0]

    @functools.cached_property
    def api(self):
        keys = {"aws_access_key_id": "dummy", "aws_secret_access_key": "dummy"}
        return boto3.Session(**keys).client("s3", "us-east-1", endpoint_url=self.endpoint, verify=self._trusted)

    @property
    def env(self):
        """Every kind of bucket gets this endpoint and dummy keys, so that no client looks for credentials."""
        account = {"private_key": "", "private_key_id": "", "client_email": "", "disable_oauth": True}
        return {
            "AWS_ENDPOINT_URL": self.endpoint,
            "AWS_ACCESS_KEY_ID": "dummy",
            "AWS_SECRET_ACCESS_KEY": "dummy",
            "AWS_REGION": "us-east-1",
            "GOOGLE_SERVICE_ACCOUNT_KEY": json.dumps(account | {"gcs_base_url": self.endpoint}),
            "GOOGLE_BEARER_TOKEN": "dummy",
            "AZURE_STORAGE_ENDPOINT": self.endpoint,
            "AZURE_STORAGE_ACCOUNT_NAME": "dummy",
            "AZURE_STORAGE_ACCOUNT_KEY": "ZHVtbXk=",
        }

    def new_bucket(self):
        name = uuid.uuid4().hex[:12]
        self.api.create_bucket(Bucket=name)
        return f"s3://{name}"

    def upload(self, folder, url):
        bucket, _, prefix = url[5:].partition("/")
        for path in folder.rglob("*"):
            if path.is_file():
                key = f"{prefix}/{path.relative_to(folder)}".lstrip("/")
                self.api.put_object(Bucket=bucket, Key=key, Body=path.read_bytes())
        return url

    def tree(self, url):
        bucket, _, prefix = f"{url}/"[5:].partition("/")
        keys = [found["Key"] for found in self.api.list_objects_v2(Bucket=bucket, Prefix=prefix).get("Contents", [])]
        return {key[len(prefix) :]: self.api.get_object(Bucket=bucket, Key=key)["Body"].read() for key in keys}

    def _serve(self, environ, start_response):
        request = environ["REQUEST_METHOD"], environ["PATH_INFO"], environ["QUERY_STRING"]
        self.authorizations.append(environ.get("HTTP_AUTHORIZATION", ""))
        if self.region and f"/{self.region}/" not in self.authorizations[-1]:
            start_response("301 Moved", [("Content-Length", "0"), ("x-amz-bucket-region", self.region)])
            return []
        if status := self.intercept(*request):
            environ["wsgi.input"].read(int(environ.get("CONTENT_LENGTH") or 0))
            start_response(f"{status} Refused", [("Content-Length", "0")])
            return []
        with self._lock:
            body = b"".join(self._app(environ, start_response))
        self.requests.append((*request, len(body)))
        return [body]


@contextlib.contextmanager
def s3_server(certificate=None):
    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    s3 = S3(certificate)
    thread = threading.Thread(target=s3.server.serve_forever, args=(0.05,))
    thread.start()
    try:
        with mock.patch.dict(os.environ, without_cloud_settings(s3.endpoint), clear=True):
            assert s3.api
            yield s3
    finally:
        s3.server.shutdown()
        thread.join()
        s3.server.server_close()
