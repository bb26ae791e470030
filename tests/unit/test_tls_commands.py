"""`tillerman tls`, on settings whose one server is down."""

import os
import ssl
from datetime import UTC, datetime, timedelta

import pytest
from cryptography import x509

from tests.support import free_port, one_message, tillerman
from tillerman_core.settings.load import load_either
from tillerman_core.trust import client_context
from tillerman_deploy.tls import authority
from tillerman_deploy.tls.authority import Authority

SETTINGS = """# Mine.
[api]
listen = "192.0.2.5:7480"
advertise = "http://ctl.example.com:7480"
tokens = [{{ name = "dba", role = "operator", token = "s3cret-s3cret-s3cret" }}]

[store]
path = "controller.db"

[clusters.shop]
user = "tillerman"
password = "s3cret"
servers.db1 = {{ host = "127.0.0.1", port = {port} }}
"""


@pytest.fixture
def config(tmp_path):
    (path := tmp_path / "controller.toml").write_text(SETTINGS.format(port=free_port()))
    path.chmod(0o640)
    return path


def tls(config, *arguments):
    done = tillerman("tls", *arguments, "--config", config)
    assert done.returncode == 0 and "PRIVATE KEY" not in done.stdout, done.stderr
    return done.stdout


def is_accepted(client, certificate, key, host):
    server = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    server.load_cert_chain(certificate, key)
    up, down = ssl.MemoryBIO(), ssl.MemoryBIO()
    sides = client.wrap_bio(down, up, server_hostname=host), server.wrap_bio(up, down, server_side=True)
    for side in sides * 2:
        try:
            side.do_handshake()
        except ssl.SSLWantReadError:
            continue
        except ssl.SSLCertVerificationError:
            return False
    return sides[0].version() is not None


@pytest.mark.parametrize(("start", "line_end"), [("", "\n"), ("\ufeff", "\r\n")])
def test_init_keeps_the_file_and_its_keys_private_and_locks_no_server_out(config, start, line_end):
    config.write_bytes((start + config.read_text().replace("\n", line_end)).encode())
    before = config.read_bytes()
    tls(config, "init", "--dry-run")
    assert (list(config.parent.iterdir()), config.read_bytes()) == ([config], before)

    assert "db1: connection refused" in tls(config, "init", "--host", "vip.example.com")
    settings = load_either(config)
    assert (settings.api.url, settings.clusters["shop"].tls) == ("https://ctl.example.com:7480", None)
    files = (config, config.with_name("ca.key"), settings.api.tls.key, settings.api.tls.ca)
    assert [path.stat().st_mode & 0o777 for path in files] == [0o640, 0o600, 0o600, 0o644]
    assert config.read_text().startswith("# Mine.")
    assert config.read_bytes().count(line_end.encode()) == config.read_bytes().count(b"\n")
    strict = ssl.create_default_context(cafile=settings.api.tls.ca)
    strict.verify_flags |= ssl.VERIFY_X509_STRICT
    hosts = ("192.0.2.5", "ctl.example.com", "vip.example.com", "192.0.2.6")
    own = settings.api.tls.certificate, settings.api.tls.key
    assert [is_accepted(strict, *own, host) for host in hosts] == [True, True, True, False]
    assert "Nothing has to change" in tls(config, "init")


def test_daemons_account_gets_its_own_key_and_not_the_authoritys(config, as_root):
    os.chown(config, 65534, 65534)
    tls(config, "init")
    keys = load_either(config).api.tls.key, config.with_name("ca.key")
    assert [path.stat().st_uid for path in (config, *keys)] == [65534, 65534, 0]


def test_plain_http_is_refused_unless_it_is_asked_for_by_name(config):
    assert "[api] is plain HTTP" in one_message(tillerman("controller", "--config", config), 2)
    config.write_text(config.read_text().replace("[api]", "[api]\nallow_plain_http = true"))
    assert tillerman("config", "check", config).returncode == 0
    config.write_text(config.read_text().replace("[store]", '[store]\netcd.urls = ["http://192.0.2.7:2379"]'))
    assert "store.etcd.allow_plain_http" in one_message(tillerman("config", "check", config), 2)


def test_renewal_needs_no_new_key_and_no_new_copy_of_an_authority_that_is_prolonged(config, monkeypatch):
    monkeypatch.setattr(authority, "CA_LIFETIME", timedelta(days=20))
    for name, text in Authority.new().files().items():
        config.with_name(name).write_text(text)
    old_copy = client_context(config.with_name("ca.pem"))
    tls(config, "init")
    tls(config, "issue", "db9.example.com")
    api, of_server = load_either(config).api.tls, config.parent / "certificates" / "db9.example.com.pem"
    before = [path.read_text() for path in (api.certificate, of_server)]

    assert "over each copy of it" in tls(config, "renew")
    assert [path.read_text() in before for path in (api.certificate, of_server)] == [False, False]
    assert x509.load_pem_x509_certificate(api.ca.read_bytes()).not_valid_after_utc.year > datetime.now(UTC).year + 10
    for client in (old_copy, client_context(api.ca)):
        assert is_accepted(client, api.certificate, api.key, "192.0.2.5")
        assert is_accepted(client, of_server, of_server, "db9.example.com")
    assert of_server.stat().st_mode & 0o777 == 0o600


def test_authority_that_is_missing_or_a_strangers_is_named(config):
    assert "ca.pem" in one_message(tillerman("tls", "renew", "--config", config), 2)
    tls(config, "init")
    config.with_name("ca.key").write_text(Authority.new().files()["ca.key"])
    assert "not a pair" in one_message(tillerman("tls", "renew", "--config", config), 2)
    assert "must be a host name" in one_message(tillerman("tls", "issue", "../x", "--config", config), 2)
