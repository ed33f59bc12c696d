import ssl
import subprocess

import pytest


@pytest.fixture
def certificate(server, tmp_path):
    key, certificate = tmp_path / "key.pem", tmp_path / "certificate.pem"
    make = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=mock -addext"
    subprocess.run([*make.split(), "subjectAltName=IP:127.0.0.1", "-keyout", key, "-out", certificate], check=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate, key)
    accept = server.get_request

    def accept_with_tls():
        connection, peer = accept()
        return context.wrap_socket(connection, server_side=True), peer

    server.get_request, server.url = accept_with_tls, server.url.replace("http", "https")
    return certificate


def test_https_needs_a_trusted_certificate(bench, certificate, monkeypatch):
    refused = bench()
    assert (refused.status, "certificate is not trusted" in refused.err) == (1, True)
    monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
    assert bench("--concurrency", 2).levels[0]["succeeded"] == 10
