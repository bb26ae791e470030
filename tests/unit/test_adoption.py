"""The adoption's rules that no lab here can show, and its files."""

import json
from dataclasses import replace

import pytest
import tomlkit

from tests.support import DATA, free_port, one_message, tillerman
from tests.unit.clusters import cluster, status
from tillerman_core.errors import UsageError
from tillerman_core.observation import Source
from tillerman_deploy import lossless, record, release
from tillerman_deploy.boot import parse_options
from tillerman_deploy.estate import Estate
from tillerman_deploy.files import REBUILD_MARIADB
from tillerman_deploy.init import proxies
from tillerman_deploy.init.floating_ip import read_floating_ip
from tillerman_lab import certificates
from tillerman_mysql.inspection import SEMI_SYNC_ROLES, Channel, Inspection, Variable

EXAMPLES = REBUILD_MARIADB.parents[1] / "examples"


def inspected(name, source=None, **variables):
    channel = Channel("repl", 30.0, 60, 10, "1") if source else None
    seen = status(name, "", read_only=bool(source), source=Source(source, 3306, "repl") if source else None)
    values = {key: Variable(key, value, True, None) for key, value in variables.items()}
    return Inspection(seen, values, channel, {}, frozenset(), [], [], {}, [], [], {}, frozenset(), False)


def test_release_resets_a_channel_that_a_promotion_left_disarmed():
    servers = {"db1": inspected("db1"), "db2": inspected("db2", "db1")}
    servers["db1"] = replace(servers["db1"], status=replace(servers["db1"].status, has_disarmed_channel=True))
    plan = release.plan(Estate("main", cluster().settings, "dba", servers), record.load(DATA / "adoption-1.json"), "")
    assert [one.where for one in plan if "RESET REPLICA ALL" in one.lines] == ["db1"]


def test_release_gives_a_former_primary_the_semi_sync_role_that_todays_primary_had():
    source, replica = SEMI_SYNC_ROLES
    kept = record.load(DATA / "adoption-1.json")
    for name, role in (("db1", source), ("db2", replica)):
        kept.servers[name].variables[role] = Variable(role, "ON", True, None)
    off = dict.fromkeys(SEMI_SYNC_ROLES, "OFF")
    sources = {"db1": "db2", "db2": None, "db3": "db2"}
    servers = {name: inspected(name, sources[name], **off) for name in sources}
    plan = release.plan(Estate("main", cluster().settings, "dba", servers), kept, "password")
    assert [(one.where, line) for one in plan for line in one.lines if "semi_sync" in line] == [
        ("db2", f"SET GLOBAL {source} = ON"),
        ("db1", f"SET GLOBAL {replica} = ON"),
    ]


def test_option_file_is_read_as_the_server_reads_it():
    text = (
        "[client]\nsync_binlog=5\n[mysqld]\nread-only\nloose_rpl_semi_sync_slave_enabled = 'ON' # why\nskip-log-bin\n"
    )
    options = parse_options(text + "[mariadb-10.11]\r\nread_only=0\r\n")
    assert (options.values, options.complete) == (
        {"read_only": "0", "rpl_semi_sync_replica_enabled": "ON", "log_bin": "OFF"},
        True,
    )
    assert parse_options("--sync_binlog=1\n").values == {"sync_binlog": "1"}
    assert not parse_options("[mysqld]\n!includedir conf.d").complete


def test_hostgroups_are_chosen_only_where_they_are_plain():
    named = {1: {"db1"}, 2: {"db1", "db2"}}
    assert proxies.choose_hostgroups(named, [(7, 8)], "db1") == (1, 2)
    assert proxies.choose_hostgroups(named | {3: {"db2"}}, [(1, 3)], "db1") == (1, 3)
    with pytest.raises(UsageError, match=r"3 has db2.*--writer"):
        proxies.choose_hostgroups(named | {3: {"db2"}}, [], "db1")


def test_floating_ip_is_found_through_includes_and_with_its_peers(tmp_path):
    instance = (
        "vrrp_instance {} {{\n interface eth1\n virtual_router_id 9\n virtual_ipaddress {{\n {} dev eth1\n }}\n{}}}\n"
    )
    peers = "unicast_src_ip 192.0.2.1\nunicast_peer {\n192.0.2.2 ! the other\n}\n"
    (tmp_path / "keepalived.conf").write_text(instance.format("web", "192.0.2.8", "") + "include *.inc\n")
    (tmp_path / "db.inc").write_text(instance.format("db", "192.0.2.9/24", peers))
    with pytest.raises(UsageError, match=r"web, db.*--vip"):
        read_floating_ip(tmp_path / "keepalived.conf", None)
    found = read_floating_ip(tmp_path / "keepalived.conf", "192.0.2.9")
    assert (found.addresses, found.interface, found.router_id) == (["192.0.2.9/24"], "eth1", 9)
    hosts = {"a": {"a.example", "192.0.2.1"}, "b": {"192.0.2.2", "198.51.100.2"}}
    assert found.peers_by_host(hosts) == {"a": ["192.0.2.2"], "b": ["192.0.2.1"]}
    with pytest.raises(UsageError, match="by its VRRP address"):
        found.peers_by_host(hosts | {"b": {"198.51.100.2"}})
    (tmp_path / "keepalived.conf").write_text(instance.format("db", "192.0.2.9", "").replace("dev eth1", "dev eth0"))
    with pytest.raises(UsageError, match="the address is on eth0"):
        read_floating_ip(tmp_path / "keepalived.conf", None)


def keepalived_file(tmp_path, inside="", before="", address="192.0.2.9/24"):
    path = tmp_path / "keepalived.conf"
    head = "vrrp_instance db {\n interface $NIC\n virtual_router_id 9\n"
    path.write_text(f"$NIC=eth1\n{before}\n{head} virtual_ipaddress {{\n {address}\n }}\n{inside}\n}}\n")
    return path


def test_each_line_of_an_instance_is_carried_over_or_named(tmp_path):
    inside = 'nopreempt\nnotify_master "/bin/tell up #1" nobody\nvirtual_routes { 10.0.0.0/8 dev ${NIC} }\n'
    inside += "authentication {\nauth_pass hunter2\n}\nunicast_peer {\n192.0.2.2/24\n}"
    found = read_floating_ip(keepalived_file(tmp_path, inside, address="192.0.2.9/24 dev eth1 label eth1:db"), None)
    assert (found.interface, found.peers) == ("eth1", ["192.0.2.2"])
    assert found.own_lines == [
        'notify_master "/bin/tell up #1" nobody',
        "virtual_routes {",
        "    10.0.0.0/8 dev eth1",
        "}",
    ]
    kept, replaced, label = found.notes
    assert "notify_master, virtual_routes" in kept
    assert replaced.endswith("your nopreempt, authentication.")
    assert label.endswith("192.0.2.9/24 will be used without label eth1:db.")


def test_what_cannot_be_carried_over_stops_init_and_is_named_at_once(tmp_path):
    group = "vrrp_sync_group both {\n group {\n web\n db\n }\n}"
    with pytest.raises(UsageError, match=r"conf:14: .* use_vmac; .* @proxy1; .*conf:2: the vrrp_sync_group both"):
        read_floating_ip(keepalived_file(tmp_path, "use_vmac\n@proxy1 notify /bin/tell", before=group), None)


def test_lossless_keeps_a_files_comments_and_other_settings():
    text = '[clusters.a]\n# why\ndurability = "async"\nallow_data_loss = true\nacks = 2\n'
    text += '[clusters.a.servers.db1]\nhost = "x"\n'
    proposed = lossless.proposed_settings(text, "a", {"db1": "own"})
    assert "# why" in proposed
    assert tomlkit.parse(proposed)["clusters"]["a"] == {
        "durability": "lossless",
        "acks": 2,
        "replication_password": {"credential": "a.replication"},
        "servers": {"db1": {"host": "x", "replication_user": "own"}},
    }


def test_lossless_shows_what_it_writes_and_removes_but_no_old_password():
    text = '[clusters.a]\nreplication_user = "repl"\nreplication_password = "hunter2"\n'
    text += '[clusters.a.servers.db1]\nhost = "x"\n'
    shown = lossless.describe_edit(text, lossless.proposed_settings(text, "a", {"db1": "own"}))
    assert {'replication_user = "own"', "# the former replication_user goes"} <= set(shown)
    assert "hunter2" not in "".join(shown)


def test_record_of_format_1_opens_and_a_newer_one_is_refused(tmp_path):
    kept = record.load(DATA / "adoption-1.json")
    assert (kept.primary, kept.servers["db2"].channel.user, kept.monitor_grant[0]) == ("db1", "repl", "monitor")
    (tmp_path / "newer.json").write_text('{"format_version": 2}')
    with pytest.raises(UsageError, match="newer tillerman"):
        record.load(tmp_path / "newer.json")


def checked(folder, kind, text):
    (folder / f"{kind}.credentials").mkdir(exist_ok=True)
    for name in ("agent-token", "database", "replication", "admin", "probe"):
        (folder / f"{kind}.credentials" / name).write_text(f"{name}-0123456789abcdef\r\n")
    (folder / f"{kind}.toml").write_bytes(text.encode())
    return tillerman("config", "check", folder / f"{kind}.toml")


def test_keepalived_line_that_its_parameters_make_too_long_is_refused_and_not_cut(tmp_path):
    with pytest.raises(UsageError, match=r"keepalived.conf:\d+: the line has more than 4096"):
        read_floating_ip(keepalived_file(tmp_path, before="$A=ab\n" + "$A=$A$A\n" * 40), None)


def test_doctor_names_the_option_for_a_missing_keepalived_file_and_a_skip_that_does_nothing(tmp_path):
    example = tomlkit.parse((EXAMPLES / "agent.toml").read_text())
    example["state_dir"], example["proxysql"]["admin"] = str(tmp_path), f"127.0.0.1:{free_port()}"
    checked(tmp_path, "agent", example.as_string())
    doctor = ["doctor", "--config", tmp_path / "agent.toml", "--keepalived", tmp_path / "keepalived.conf"]
    assert "with --keepalived" in one_message(tillerman(*doctor), 2)

    del example["keepalived"]
    checked(tmp_path, "agent", example.as_string())
    done = tillerman(*doctor, "--skip", "proxy_reachable", "--skip", "nope")
    assert "proxy_reachable" not in done.stdout
    assert done.stderr == "--skip 'nope' left nothing out: no finding has that name.\n"


def test_example_of_an_agent_is_valid_once_it_has_tls(tmp_path):
    assert "tls init" in one_message(checked(tmp_path, "agent", (EXAMPLES / "agent.toml").read_text()), 2)
    certificates.write(tmp_path, {})
    (path := tmp_path / "agent.toml").write_text(f'state_dir = "."\n{path.read_text()}')
    assert tillerman("tls", "init", "--config", path).returncode == 0
    assert "agent proxy1, with proxysql" in tillerman("config", "check", path).stdout


@pytest.mark.parametrize(
    ("arguments", "status", "code", "said"),
    [
        (["doctor", "--config", "absent.toml"], 2, "usage", "absent.toml"),
        (["doctor", "--fix"], 2, "usage", "leave --json out"),
        (["lab", "bench", "--scenario", "kill"], 2, "usage", "primary-killed"),
        (["store", "import", "absent.json", "--config", "SETTINGS"], 1, "failed", "cannot use absent.json: No such"),
    ],
)
def test_error_is_a_document_when_json_is_asked_for(tmp_path, arguments, status, code, said):
    checked(tmp_path, "controller", (EXAMPLES / "controller.toml").read_text())
    done = tillerman(*(tmp_path / "controller.toml" if word == "SETTINGS" else word for word in arguments), "--json")
    error = json.loads(done.stdout)
    assert (done.returncode, error["code"]) == (status, code) and said in error["detail"] and said in done.stderr


@pytest.mark.parametrize(
    ("start", "line_end", "duration"), [("", "\n", "2s"), ("\ufeff", "\n", "2 s"), ("\ufeff", "\r\n", "2000ms")]
)
def test_settings_work_alike_however_they_were_saved(tmp_path, start, line_end, duration):
    text = start + (EXAMPLES / "controller.toml").read_text().replace('"5s"', f'"{duration}"').replace("\n", line_end)
    text = text.replace("192.0.2.5", "127.0.0.1")
    assert (
        "shop: observe, lossless, 3 servers, failure_timeout 2 s, max_lag 2 s"
        in checked(tmp_path, "controller", text).stdout
    )


@pytest.mark.parametrize(
    ("mistake", "advice"),
    [
        ("max_lag = 2s", "put the value of max_lag in straight double quotes"),
        ("max_lag: 2", "write = after max_lag"),
        ('max_lag = "2s"\nmax_lag = "3s"', "max_lag is set twice"),
        ('maxlag = "2s"', "clusters.shop.maxlag is not a setting; did you mean max_lag?"),
        ('fence = ["C:\\hunter2"]', "the value of fence has a backslash"),
    ],
)
def test_mistake_names_the_file_the_key_and_the_fix(tmp_path, mistake, advice):
    text = (EXAMPLES / "controller.toml").read_text().replace('max_lag = "5s"', mistake)
    said = one_message(checked(tmp_path, "controller", text), 2)
    assert str(tmp_path / "controller.toml") in said and advice in said and "hunter2" not in said
