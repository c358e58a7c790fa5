"""TLS with no CA trusts what Python's `ssl` does."""

import hashlib

import pytest
import trustme
from cryptography import x509
from support.harness import W0, W1

import farside as far
from farside import errors
from farside.transport.credentials import system_roots


@pytest.fixture
def files(tmp_path, monkeypatch):
    """A worker's certificate, and its authority as a file and as a folder in OpenSSL's layout."""
    authority = trustme.CA(organization_name="o", organization_unit_name="u")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(tmp_path / "worker.pem")
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    trustme.CA().cert_pem.write_to_path(tmp_path / "stranger.pem")
    subject = x509.load_pem_x509_certificate(authority.cert_pem.bytes()).subject.public_bytes()
    (tmp_path / "hashed").mkdir()
    (tmp_path / "hashed" / f"{hashlib.sha1(subject[2:]).digest()[3::-1].hex()}.0").symlink_to(tmp_path / "ca.pem")
    (tmp_path / "hashed" / "00000000.0").symlink_to("removed.pem")
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("GRPC_DEFAULT_SSL_ROOTS_FILE_PATH", raising=False)
    monkeypatch.setenv("SSL_CERT_FILE", "stranger.pem")
    monkeypatch.setenv("SSL_CERT_DIR", ".")  # nothing in it has a hashed name


def test_clients_and_workers_use_the_systems_roots(files, fleet, monkeypatch):
    workers = fleet.workers(2, "--tls-cert=worker.pem", "--tls-key=worker.pem", SSL_CERT_FILE="ca.pem")
    with pytest.raises(errors.UnauthenticatedError, match="not trusted"):
        fleet.connect(*workers, tls=far.TLS())
    for name, value in [("SSL_CERT_FILE", "ca.pem"), ("SSL_CERT_DIR", "missing:hashed")]:
        with monkeypatch.context() as patch:
            patch.setenv(name, value)
            with fleet.connect(*workers, tls=far.TLS()):
                assert far.arange(3, device=W0).to_device(W1).numpy().tolist() == [0, 1, 2]
            with pytest.raises(errors.UnauthenticatedError, match="not trusted"):
                fleet.connect(*workers, tls=far.TLS(ca="stranger.pem"))


def test_the_systems_roots_admit_no_client(files, fleet):
    with pytest.raises(errors.InvalidArgumentError, match="needs a CA"):
        far.TLS(cert="worker.pem", key="worker.pem", require_client_cert=True)
    flags = ["--tls-cert=worker.pem", "--tls-key=worker.pem", "--tls-ca=stranger.pem", "--tls-require-client-cert"]
    worker = fleet.worker(*flags, SSL_CERT_FILE="ca.pem")
    with pytest.raises(errors.UnavailableError, match="client certificate"):
        fleet.connect(worker, tls=far.TLS("ca.pem", "worker.pem", "worker.pem"), timeout=0.5)


def test_variables_that_lead_nowhere_are_not_replaced_by_grpcs_bundle(files, monkeypatch):
    monkeypatch.setenv("SSL_CERT_FILE", "missing.pem")
    with pytest.raises(errors.InvalidArgumentError, match="no certificate through SSL_CERT_FILE or SSL_CERT_DIR"):
        far.connect("127.0.0.1:1", tls=far.TLS())
    monkeypatch.setenv("GRPC_DEFAULT_SSL_ROOTS_FILE_PATH", "ca.pem")
    assert system_roots() is None
