"""The page's files over HTTP, without a browser."""

import http.client

import pytest

import ckptsvc


@pytest.mark.parametrize(
    ("path", "media_type"),
    [
        ("/", "html"),
        ("/static/views/tree.js", "javascript"),
        ("/static/styles/base.css", "css"),
        ("/static/logo.svg", "svg"),
    ],
)
def test_files_have_their_type_and_the_security_headers(client, path, media_type):
    response = client.get(path)
    assert media_type in response.headers["content-type"]
    unchanged = client.get(path, headers={"If-None-Match": response.headers["etag"]})
    for answer, status in ((response, 200), (unchanged, 304), (client.head(path), 200)):
        assert (answer.status_code, answer.headers["x-content-type-options"]) == (status, "nosniff")
        assert answer.headers["content-security-policy"].startswith("default-src 'self'")


@pytest.mark.parametrize(
    "name", ["", "views", "absent.js", "../__init__.py", "%2e%2e/__init__.py", "%00", ckptsvc.__file__], ids=range(7)
)
def test_nothing_else_is_served(client, name):
    connection = http.client.HTTPConnection("127.0.0.1", client.base_url.port)  # sends the path as it is
    connection.request("GET", f"/static/{name}")
    response = connection.getresponse()
    assert (response.status, response.headers["content-type"]) == (404, "application/problem+json")
    connection.close()
