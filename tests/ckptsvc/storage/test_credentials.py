"""Credentials, regions, proxies and TLS, with dummy keys. The loopback server is also every metadata service."""

import json
import os
import socket
import subprocess
import sys

import pytest

import ckptsvc
from ckptsvc.storage import Store
from tests.support.buckets import s3_server

KEYS = {"AWS_ACCESS_KEY_ID": "dummy", "AWS_SECRET_ACCESS_KEY": "dummy"}


@pytest.fixture(scope="module")
def server():
    with s3_server() as s3:
        yield s3


@pytest.fixture
def size(server, tmp_path, monkeypatch):
    """Asks for an object's size with these variables. The home folder is empty, and the machine may be asked."""
    url = server.new_bucket()
    server.api.put_object(Bucket=url[5:], Key="a", Body=b"abc")
    server.authorizations.clear()
    for name in ("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE"):
        monkeypatch.delenv(name)
    endpoints = ("AWS_ENDPOINT_URL", "GOOGLE_BASE_URL", "AZURE_STORAGE_ENDPOINT")
    for name, value in (dict.fromkeys(endpoints, server.endpoint) | {"HOME": tmp_path}).items():
        monkeypatch.setenv(name, str(value))
    monkeypatch.setenv("CKPTSVC_BUCKET_RETRY_SECONDS", "1")
    (tmp_path / ".aws").mkdir()

    def ask(scheme="s3", **variables):
        with monkeypatch.context() as patch:
            for name, value in variables.items():
                patch.delenv(name) if value is None else patch.setenv(name, str(value))
            return Store().sizes([f"{scheme}{url[2:]}/a"])[0]

    return ask


def test_profiles_give_keys_region_and_endpoint(size, server, tmp_path):
    (tmp_path / "keys.json").write_text(json.dumps({"Version": 1, "AccessKeyId": "program", "SecretAccessKey": "x"}))
    (tmp_path / ".aws/credentials").write_text("[default]\naws_access_key_id=usual\naws_secret_access_key=x\n")
    (tmp_path / ".aws/config").write_text(
        f"[profile team]\nregion=eu-north-1\nendpoint_url={server.endpoint}\n"
        f"credential_process=cat {tmp_path}/keys.json\n"
    )
    assert (size(), "=usual/" in server.authorizations[-1]) == (3, True)
    assert size(AWS_PROFILE="team", AWS_ENDPOINT_URL=None, AWS_PROXY_URL=server.endpoint) == 3
    assert "=program/" in server.authorizations[-1]
    assert "/eu-north-1/" in server.authorizations[-1]
    assert (size(AWS_PROFILE="team", **KEYS), "=dummy/" in server.authorizations[-1]) == (3, True)


@pytest.mark.parametrize(
    ("scheme", "variables", "words"),
    [
        ("s3", {"AWS_PROFILE": "absent"}, "'absent'.*could not be found"),
        ("s3", {"AWS_PROFILE": "bare"}, "'bare' has no credentials"),
        ("s3", {"AWS_PROFILE": "sso"}, "'sso'.*SSO.*aws sso login"),
        ("s3", {"AWS_ACCESS_KEY_ID": "dummy"}, "AWS_SECRET_ACCESS_KEY is not"),
        ("s3", {"AWS_SHARED_CREDENTIALS_FILE": "absent"}, "AWS_SHARED_CREDENTIALS_FILE"),
        ("s3", {}, "No AWS credentials"),
        ("gs", {"GOOGLE_APPLICATION_CREDENTIALS": "external.json"}, "'external_account'"),
        ("gs", {"GOOGLE_APPLICATION_CREDENTIALS": "absent.json"}, "absent.json.*No such file"),
        ("az", {"AZURE_STORAGE_CONNECTION_STRING": "DefaultEndpointsProtocol=https"}, "CONNECTION_STRING.*quotes"),
        ("az", {"AZURE_CLIENT_SECRET": "x", "AZURE_CLIENT_ID": "x"}, "AZURE_TENANT_ID is not"),
        ("az", {"AZURE_CLIENT_CERTIFICATE_PATH": "x"}, "AZURE_CLIENT_CERTIFICATE_PATH"),
    ],
)
def test_unusable_credentials_are_refused_by_name(scheme, variables, words, size, server, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "external.json").write_text('{"type": "external_account"}')
    (tmp_path / ".aws/config").write_text(
        "[profile bare]\nregion=us-east-1\n[profile sso]\nsso_region=us-east-1\nsso_account_id=1\nsso_role_name=r\n"
        f"sso_start_url={server.endpoint}\n"
    )
    with pytest.raises(ckptsvc.AccessDenied, match=words):
        size(scheme, **variables)
    assert server.authorizations == []  # nor was the machine's identity asked for


def test_a_profile_without_botocore_is_refused(size, monkeypatch):
    monkeypatch.setitem(sys.modules, "botocore.session", None)
    with pytest.raises(ckptsvc.AccessDenied, match="pip install botocore"):
        size(AWS_PROFILE="team")


def test_a_machine_without_an_identity_is_not_waited_for(size, server, monkeypatch):
    monkeypatch.setattr(server, "intercept", lambda *_: 503)
    with pytest.raises(ckptsvc.CkptsvcError, match="no credentials are set"):
        size(AWS_EC2_METADATA_DISABLED=None, CKPTSVC_BUCKET_RETRY_SECONDS=None)
    assert len(server.authorizations) == 3


def test_a_token_stands_in_for_an_external_account(size, server, tmp_path):
    (path := tmp_path / "external.json").write_text('{"type": "external_account"}')
    assert size("gs", GOOGLE_APPLICATION_CREDENTIALS=path, GOOGLE_BEARER_TOKEN="dummy") == 3
    assert server.authorizations[-1] == "Bearer dummy"


def test_an_azure_connection_string(size, server):
    text = f"DefaultEndpointsProtocol=http;AccountName=team;AccountKey=ZHVtbXk=;BlobEndpoint={server.endpoint};"
    assert size("az", AZURE_STORAGE_CONNECTION_STRING=text) == 3
    assert server.authorizations[-1].startswith("SharedKey team:")


def test_obstores_proxy_setting_is_used_and_a_dead_endpoint_is_named(size, server):
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        variables = KEYS | {"AWS_ENDPOINT_URL": f"http://127.0.0.1:{unheard.getsockname()[1]}"}
        assert size(AWS_PROXY_URL=server.endpoint, **variables) == 3
        with pytest.raises(ckptsvc.CkptsvcError, match="Connection refused"):
            size(CKPTSVC_BUCKET_RETRIES=0, **variables)


def test_a_private_ca_and_the_buckets_own_region(tmp_path):
    certificate, key = str(tmp_path / "certificate.pem"), str(tmp_path / "key.pem")
    words = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    words += " -addext basicConstraints=CA:FALSE"
    subprocess.run([*words.split(), "-keyout", key, "-out", certificate], check=True, capture_output=True)
    with s3_server((certificate, key)) as s3:  # which restores the environment
        os.environ.update(s3.env)
        url = s3.new_bucket()
        s3.api.put_object(Bucket=url[5:], Key="a", Body=b"abc")
        with pytest.raises(ckptsvc.CkptsvcError, match=r"TLS failed with InvalidCertificate UnknownIssuer.*CA_BUNDLE"):
            Store().exists(url + "/a")
        os.environ["AWS_CA_BUNDLE"] = key
        with pytest.raises(ckptsvc.UsageError, match="no certificate"):
            Store().exists(url + "/a")
        os.environ["AWS_CA_BUNDLE"], s3.region = certificate, "eu-west-3"
        assert Store().file(url + "/a").size == 3
