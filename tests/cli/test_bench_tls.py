"""`msgxfer bench` over TLS."""

import shlex

import pytest
import trustme
from cryptography.hazmat.primitives import serialization

from tests.cli.bench import SERVER, SHORT_BENCH, report_of
from tests.support import commands
from tests.support.commands import complaint_of, run

IDENTITY = ("--tls-cert", "server.crt", "--tls-key", "server.key")
TRUST = ("--tls-ca-file", "ca.crt")


@pytest.fixture(autouse=True)
def certificates(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    authority = trustme.CA()
    authority.cert_pem.write_to_path("ca.crt")
    trustme.CA().cert_pem.write_to_path("other-ca.crt")
    server = authority.issue_cert("127.0.0.1", "node1.example")
    server.cert_chain_pems[0].write_to_path("server.crt")
    server.private_key_pem.write_to_path("server.key")
    authority.issue_cert("client").private_key_and_cert_chain_pem.write_to_path("client.pem")
    key = serialization.load_pem_private_key(server.private_key_pem.bytes(), None)
    form = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8
    locked = key.private_bytes(*form, serialization.BestAvailableEncryption(b"secret"))
    (tmp_path / "locked.key").write_bytes(locked)


def complaint_about(address, *arguments):
    return complaint_of(run(*SHORT_BENCH, "--connect", address, *arguments))


@pytest.mark.parametrize("mode", [(), ("--stream",)], ids=["ping-pong", "stream"])
def test_one_command_runs_both_sides(mode):
    assert report_of(*mode, *IDENTITY, *TRUST)["transport"] == "tls"


def test_one_command_tells_of_a_failure_once():
    [line] = complaint_of(run(*SHORT_BENCH, *IDENTITY)).splitlines()
    assert "certificate verify failed" in line


def test_a_client_always_verifies_its_server():
    with commands.server(*SERVER, *IDENTITY) as (_, address):
        for untrusting in (["--tls"], ["--tls-ca-file", "other-ca.crt"]):
            assert "certificate verify failed" in complaint_about(address, *untrusting)
        assert "mismatch" in complaint_about(address, *TRUST, "--tls-hostname", "node2.example")
        assert "give --tls options to both" in complaint_about(address)
        named = report_of("--connect", address, *TRUST, "--tls-hostname", "node1.example")
        by_the_system = report_of("--connect", address, "--tls", SSL_CERT_FILE="ca.crt")
    assert named["transport"] == by_the_system["transport"] == "tls"


def test_a_server_with_authorities_requires_a_certificate():
    with commands.server(*SERVER, *IDENTITY, *TRUST) as (_, address):
        assert "certificate required" in complaint_about(address, *TRUST)
        report = report_of("--connect", address, *TRUST, "--tls-cert", "client.pem")
    assert report["transport"] == "tls"


def test_a_client_does_not_fall_back_to_plain_text():
    with commands.server(*SERVER) as (_, address):
        assert "give --tls options to both" in complaint_about(address, *TRUST)


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ("--tls", "needs a certificate"),
        ("--listen 127.0.0.1:0 --tls-ca-file ca.crt", "needs a certificate"),
        ("--listen 127.0.0.1:0 --tls-hostname node1", "--tls-hostname is the client's"),
        ("--tls-key server.key", "--tls-key needs --tls-cert"),
        ("--tls-cert gone.crt", "--tls-cert gone.crt: No such file"),
        ("--tls-cert server.crt --tls-key gone.key", "--tls-key gone.key: No such file"),
        ("--tls-ca-file gone.crt", "--tls-ca-file gone.crt: No such file"),
        ("--tls-ca-file ''", "--tls-ca-file ."),
        ("--tls-ca-file server.key", "--tls-ca-file server.key holds no certificate"),
        ("--tls-cert server.key --tls-key server.crt", "server.key holds no certificate"),
        ("--tls-cert server.crt", "holds no private key in PEM form; give --tls-key"),
        ("--tls-cert server.crt --tls-key ca.crt", "--tls-key ca.crt holds no private key"),
        ("--tls-cert server.crt --tls-key client.pem", "doesn't belong to the certificate"),
        ("--tls-cert server.crt --tls-key locked.key", "locked.key is encrypted"),
        ("--tls-hostname ''", "is not a host name"),
        ("--tls-cert client.pem --transport shm", "isn't encrypted"),
    ],
)
def test_wrong_files_and_options_are_named(arguments, complaint):
    done = run("-m", "msgxfer", "bench", *shlex.split(arguments))
    assert complaint in complaint_of(done)
    assert done.stdout == ""
