"""TLS by default: what crosses the network, the way there from plain HTTP, and renewal."""

import re
import shutil
from datetime import timedelta

import pytest

from tests.adoption import person
from tests.adoption.person import config_of, findings, on
from tests.fleet import capture
from tests.support import HOSTS, assert_nothing_lost, edited, problem, replication, stop, until, until_replaced
from tillerman_deploy.tls import names
from tillerman_deploy.tls.authority import Authority
from tillerman_lab import access, faults, lifecycle
from tillerman_lab.client import CheckingClient
from tillerman_lab.processes import wait_for

DAEMONS = {"ctl1": "controller", "proxy1": "agent", "proxy2": "agent"}
# ProxySQL's own connections to the servers are the user's to encrypt.
PROXYSQLS_USERS = re.compile(rb"\0(monitor|app|app_ro|reports)\0")


def in_the_clear(sent):
    return {
        link
        for link, connections in sent.items()
        for data in connections
        if not capture.has_tls(data) and not PROXYSQLS_USERS.search(data[:60])
    }


def fail_over(lab):
    lifecycle.wait_until_ready(lab)
    faults.kill(lab, old := access.status(lab)["primary"], "database")
    until_replaced(lab, old)
    until(lab, lambda now: now["protected"])


@pytest.mark.timeout(900)
def test_nothing_can_be_read_through_an_adoption_and_a_failover(make_lab, database, tmp_path):
    lab = make_lab(database, "proxysql", unmanaged=True)
    access.sql(lab, "db1", "ALTER USER repl REQUIRE SSL")
    with capture.capturing(lab, tmp_path) as sent:
        made, said = person.init(lab)
        assert said.count("is verified against") == 3
        person.install(lab, made)
        person.replace_heartbeat(lab, made)
        wait_for("the accounts", lambda: "grants" not in {one["check"] for one in findings(lab)})
        on(lab, "ctl1", *person.doctor_arguments(lab, "ctl1"), "--fix", "--yes", status=(0, 1))
        person.set_mode(lab, "follow")
        for host in HOSTS:
            person.take_over(lab, host)
        person.manage(lab)
        person.make_lossless(lab)
        person.set_mode(lab, "auto")
        until(lab, lambda now: now["failover_ready"]["ready"])
        faults.kill(lab, old := access.status(lab)["primary"], "database")
        until_replaced(lab, old)
        until(lab, lambda now: now["protected"])
    assert {
        ("ctl1", "db2", 3306),
        ("ctl1", "proxy1", 6032),
        ("proxy2", "ctl1", 7480),
        ("proxy1", "db3", 3306),
    } <= sent.keys()
    assert [link for link in sent if link[0].startswith("db") and link[2] == 3306] != []
    assert in_the_clear(sent) == set()
    secrets = {
        str(path): path.read_text().strip() for path in [*made.glob("*/*.credentials/*"), made / "operator.token"]
    }
    assert len(secrets) > 10 and capture.readable(tmp_path, secrets | {"admin": lab.admin.password}) == set()


def test_same_search_finds_the_tokens_and_the_links_with_tls_off(make_lab, tmp_path):
    lab = make_lab(proxy="haproxy", tls=False)
    with capture.capturing(lab, tmp_path) as sent:
        stop(lab, "ctl1", "controller")
        lifecycle.start(lab, "ctl1")
        fail_over(lab)
    assert {("proxy1", "ctl1", 7480), ("ctl1", "db2", 3306)} <= in_the_clear(sent)
    secrets = lab.agent_tokens | {"replication": lab.accounts["repl_db1"].password}
    assert capture.readable(tmp_path, secrets) == secrets.keys()


def test_installation_without_tls_is_refused_and_is_brought_to_it_with_no_failed_write(make_lab):
    lab = make_lab(tls=False)
    for node in DAEMONS:
        path = config_of(lab, node)
        path.write_text(re.sub(r"(?m)^(allow_plain_http = true|tls = false)\n", "# mine\n", path.read_text()))
        assert "run `tillerman tls init`" in on(lab, node, "config", "check", path, status=(2,))
        assert "allow_plain_http = true" in on(lab, node, DAEMONS[node], "--config", path, status=(2,))

    def tls_init(node, status=(0,)):
        return on(lab, node, "tls", "init", "--config", config_of(lab, node), status=status)

    def of_tls(node="ctl1"):
        return [
            one for one in findings(lab, node) if one["check"] in ("server_tls", "servers_unverified", "plain_http")
        ]

    with CheckingClient(lab, writers=1, readers=0) as client:
        assert "copy its ca.pem" in tls_init("proxy1", status=(2,))
        assert "db3 offers no TLS" in tls_init("ctl1")
        for host in HOSTS:
            shutil.copy(lab.folder / "ctl1" / "ca.pem", lab.folder / host)
            tls_init(host)
        for node, daemon in DAEMONS.items():
            assert "# mine" in config_of(lab, node).read_text()
            person.reload(lab, node, daemon)
        wait_for("plain HTTP to end", lambda: "write https://" in on(lab, "client", "status", status=(0, 1)))
        lab.api, lab.ca = [lab.api[0].replace("http:", "https:")], lab.folder / "ctl1" / "ca.pem"
        lab.write("lab.json")
        lifecycle.wait_until_ready(lab)
        client.wait_for_writes()
    assert client.failed_writes == 0
    assert "Nothing has to change" in tls_init("ctl1")

    assert [(one["severity"], one["where"]) for one in of_tls()] == [("error", name) for name in lab.names("database")]
    for finding in reversed(of_tls()):
        copy, options, _ = finding["fix"]
        shutil.copy(re.search(r"copy (\S+)", copy["lines"][0])[1], own := lab.folder / finding["where"] / "own.pem")
        person.set_options(
            lab, finding["where"], *(line.replace(names.ON_A_SERVER, str(own)) for line in options["lines"])
        )
        person.restart_in_maintenance(lab, finding["where"])
    for node, daemon in DAEMONS.items():
        assert [one["check"] for one in of_tls(node)] == ["servers_unverified"]
        assert tls_init(node).count("is verified against the authority") == 3
        assert of_tls(node) == [] and "verify_identity" not in config_of(lab, node).read_text()
        person.reload(lab, node, daemon)
    replicas = set(lab.names("database")) - {until(lab, lambda now: now["failover_ready"]["ready"])["primary"]}
    wait_for(
        "encrypted replication", lambda: {replication(lab, name)["Source_SSL_Allowed"] for name in replicas} == {"Yes"}
    )
    fail_over(lab)


def test_expiry_is_alerted_and_renewal_ends_it_with_no_client_noticing(any_lab):
    lab, folder = any_lab, any_lab.folder / "ctl1"
    for file in ("ca.pem", "ca.key"):
        shutil.copy(lab.ca.with_name(file), folder)
    (of_db2 := folder / names.issued_for(lab.nodes["db2"].address)).parent.mkdir()
    for node, days, file in (("ctl1", 29, lab.ca.with_name("ctl1.pem")), ("db2", 1, of_db2)):
        issued = Authority.load(folder).issue([lab.nodes[node].address], timedelta(days=days))
        file.write_text(issued.certificate)
        lab.ca.with_name(f"{node}.key").write_text(issued.key)

    def give_db2_its_certificate():
        shutil.copy(of_db2, lab.ca.with_name("db2.pem"))
        access.sql(lab, "db2", "FLUSH LOCAL SSL")

    def severities(now):
        return sorted(one["severity"] for one in now["conditions"] if one["kind"] == "certificate_expires")

    give_db2_its_certificate()
    with edited(lab, "ctl1", "controller"):
        pass
    assert "tillerman tls renew" in problem(lab, "ctl1.pem expires on")
    until(lab, lambda now: severities(now) == ["page", "warning"])
    assert [one["where"] for one in findings(lab) if one["check"] == "certificate_expires"] == ["the controller", "db2"]
    with CheckingClient(lab, writers=2) as client:
        assert "FLUSH LOCAL SSL" in on(lab, "ctl1", "tls", "renew", "--config", config_of(lab, "ctl1"))
        give_db2_its_certificate()
        person.reload(lab, "ctl1", "controller")
        until(lab, lambda now: not now["problems"] and sum(one["connected"] for one in now["agents"]) == 2)
        client.wait_for_writes()
        assert_nothing_lost(client)
    assert (client.failed_writes, client.failed_reads, access.status(lab)["epoch"]) == (0, 0, 1)
    assert [one for one in findings(lab) if one["check"] == "certificate_expires"] == []
