import re
from pathlib import Path

import pytest

from tests.support import one_message, tillerman
from tillerman_core.errors import UsageError
from tillerman_core.settings.agent import AgentSettings
from tillerman_core.settings.controller import ControllerSettings
from tillerman_core.settings.load import load_settings
from tillerman_core.settings.values import Address, Section, parse_duration

CONTROLLER = """
[[api.tokens]]
name = "dba"
role = "operator"
token = "s3cret-s3cret-s3cret"

[clusters.main]
user = "tillerman"
password = "s3cret"
failure_timeout = "2s"
servers.db1 = { host = "192.0.2.1" }
servers.db2 = { host = "2001:db8::2", priority = "never" }
"""
AGENT = """
name = "proxy1"
controller = { urls = ["http://192.0.2.9:7480"], token = "s3cret-s3cret-s3cret" }
haproxy = { admin = "/run/haproxy/admin.sock" }
keepalived = { address = "192.0.2.100/24", interface = "eth0", router_id = 7 }
clusters.main = { user = "agent", password = "s3cret", writer_backend = "w", reader_backend = "r" }
"""
MANUAL = (Path(__file__).parents[2] / "docs" / "settings.md").read_text


@pytest.fixture
def load(tmp_path):
    def load(text, model=ControllerSettings):
        (tmp_path / "settings.toml").write_bytes(text if isinstance(text, bytes) else text.encode())
        return load_settings(tmp_path / "settings.toml", model)

    return load


def test_defaults_are_the_safe_ones(load):
    settings = load(CONTROLLER)
    cluster = settings.clusters["main"]
    assert settings.api.listen == Address("127.0.0.1", 7480)
    assert (cluster.mode, cluster.durability, cluster.failover_cooldown) == ("observe", "lossless", 600)
    assert "s3cret" not in repr(settings)


def test_timing_sets_defaults_that_a_key_overrides(load):
    cluster = load(CONTROLLER + 'timing = "fast"').clusters["main"]
    assert (cluster.failure_timeout, cluster.degrade_after, cluster.max_lag) == (2, 5, 1)


@pytest.mark.parametrize("spelling", ['"2 s"', '"2000ms"', '"2.0s"', "2", '"2"', '"1s 1000ms"'])
def test_durations(load, spelling):
    assert load(CONTROLLER.replace('"2s"', spelling)) == load(CONTROLLER)


def test_durations_as_people_type_them():
    assert [parse_duration(text) for text in ("1h30m", "7d", "90", "1min30s", ".5h")] == [5400, 604800, 90, 90, 1800]
    for unclear in ("1h30", "", "h", "-5", "1e3", "1.2.3s", "31d", "9" * 100_000):
        with pytest.raises(ValueError, match="must be"):
            parse_duration(unclear)


@pytest.mark.parametrize("content", ["", "\n", "\ufeff\r\n"])
def test_empty_password_file_is_an_error(load, tmp_path, content):
    (tmp_path / "password").write_text(content)
    with pytest.raises(UsageError, match="password, which is empty"):
        load(CONTROLLER.replace('"s3cret"', '{ file = "password" }'))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_saved_on_windows(load, encoding):
    assert load(CONTROLLER.replace("\n", "\r\n").encode(encoding)) == load(CONTROLLER)


def test_secret_from_a_file_or_the_environment(load, tmp_path, monkeypatch):
    (tmp_path / "password").write_text("s3cret\n")
    monkeypatch.setenv("DB_PASSWORD", "s3cret")
    for source in ('{ file = "password" }', '{ env = "DB_PASSWORD" }'):
        assert load(CONTROLLER.replace('"s3cret"', source)) == load(CONTROLLER)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("failure_timeout", "failure_timout", "failure_timout is not a setting; did you mean failure_timeout?"),
        ("password =", "pasword =", "clusters.main.pasword is not a setting; did you mean password?"),
        ('host = "192', 'hots = "192', "clusters.main.servers.db1.hots is not a setting; did you mean host?"),
        ("role =", "rolle =", "api.tokens[1].rolle is not a setting; did you mean role?"),
        ("[clusters.", "[cluster.", "cluster is not a setting; did you mean clusters?"),
        ('token = "s3cret-s3cret-s3cret"', "", "api.tokens[1] needs either a hash or a token"),
        ("s3cret-s3cret-s3cret", "s3cret", "needs 16 or more"),
        ('"2s"', '"soon"', 'must be a duration, such as "500ms"'),
        ('user = "', 'tls = true\nuser = "', "clusters.main.tls must be a table, or false"),
        ('user = "', 'tls.ac = "x"\nuser = "', "clusters.main.tls.ac is not a setting"),
        ('user = "', 'tls.verify_identity = false\nuser = "', "needs a ca with verify_identity = false"),
        ('"2s"', "nan", "must be between"),
        ('"never"', '"nope"', "db2.priority must be a whole number, without quotes, or must be 'never'"),
        ('"s3cret"', '{ file = "absent" }', "which cannot be read"),
        ('"s3cret"', '"s3cret', "not valid TOML"),
        ("2001:db8::2", "192.0.2.1", "lists 192.0.2.1:3306 twice, as db1 and db2"),
        ("192.0.2.1", "db'; DROP", "must be a host name"),
        ("192.0.2.1", "192.0.2.312", "db1.host is no IPv4 address"),
        ("192.0.2.1", "192.0.2.011", "db1.host is no IPv4 address"),
        ("192.0.2.1", "192.0.2", "db1.host is no IPv4 address"),
        ("servers.db1", 'servers."d b"', "clusters.main.servers.d b must be at most 63 letters"),
        ('user = "', 'mode = "auto"\nuser = "', "needs replication_user and replication_password in auto mode"),
    ],
)
def test_a_mistake_gets_one_line_with_the_file_and_no_secret(load, old, new, message):
    with pytest.raises(UsageError) as caught:
        load(CONTROLLER.replace(old, new))
    [line] = str(caught.value).splitlines()
    assert message in line
    assert "settings.toml: " in line
    assert "s3cret" not in line


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("192.0.2.9", "192.0.2.312", "is no IPv4 address"),
        ("router_id", 'own_lines = ["}", "global_defs {"], router_id', "has a brace with no partner"),
        ("router_id", "routerid", "keepalived.routerid is not a setting; did you mean router_id?"),
        ('"r" }', '"w" }', "gives backend w to both"),
        ('"r" }', '"r; shutdown frontend x" }', "reader_backend must be at most 63 letters"),
        ("eth0", "eth0\\n}", "must be the name of a network interface"),
        ("haproxy = {", "# {", "needs exactly one of"),
        (', reader_backend = "r"', "", "needs clusters.main.reader_backend"),
    ],
)
def test_mistakes_in_the_agents_settings(load, old, new, message):
    assert load(AGENT, AgentSettings).haproxy.admin == Path("/run/haproxy/admin.sock")
    with pytest.raises(UsageError, match=re.escape(message)):
        load(AGENT.replace(old, new), AgentSettings)


@pytest.mark.parametrize(("daemon", "text"), [("controller", CONTROLLER), ("agent", AGENT)])
def test_daemons_refuse_a_misspelt_setting(tmp_path, daemon, text):
    path = tmp_path / "settings.toml"
    assert "cannot read the settings" in one_message(tillerman(daemon, "--config", path), 2)
    path.write_text(text.replace("user =", "usr ="))
    assert "did you mean user?" in one_message(tillerman(daemon, "--config", path), 2)


def subclasses_of(kind):
    return [one for child in kind.__subclasses__() for one in (child, *subclasses_of(child))]


def test_the_manual_names_every_setting():
    # The REST API has a body that is a section too.
    sections = [section for section in subclasses_of(Section) if section.__module__.startswith("tillerman_core")]
    keys = {key for section in sections for key in section.model_fields}
    assert [key for key in sorted(keys) if not re.search(rf"[`.\[]{key}[`.\]]", MANUAL())] == []
