import pytest

from tests.unit.clusters import NOW, WALL, cluster, storing
from tillerman_controller.model.members import Maintenance
from tillerman_controller.model.snapshot import AgentContact
from tillerman_controller.routing import hosts, limits, routes
from tillerman_controller.rules import membership
from tillerman_core.errors import Refused
from tillerman_core.fitness import Fitness
from tillerman_core.route import ClusterReport, Report
from tillerman_core.settings.controller import LimitSettings

VIP = "192.0.2.100"


def host(holds=False, **changes):
    return Report(
        **{"proxy_healthy": True, "holds_vip": holds, "vip": VIP, "clusters": {"main": ClusterReport()}} | changes
    )


def target(to=None, **others):
    try:
        return hosts.plan_move({"a": host(holds=True)} | others, None, to).target
    except Refused as refusal:
        return refusal.code


@pytest.mark.parametrize(
    ("found", "expected"),
    [
        (target(b=host(unfit="drained"), c=host()), "c"),
        (target("a", b=host()), None),
        (target(), "no_fit_host"),
        (target("b", b=host(problems={"keepalived_down": "stopped"}), c=host()), "no_fit_host"),
        (target(a=host(holds=True, preferred=True), b=host()), "preferred_holder"),
        (target(b=host(holds=True)), "no_one_holder"),
        (target(b=host(vip="192.0.2.101")), "unknown_address"),
    ],
)
def test_where_the_address_may_be_moved(found, expected):
    assert found == expected


@pytest.mark.parametrize("old_claim", [one.value for one in Fitness if one is not Fitness.FIT])
def test_end_of_a_drain_shows_only_once_the_host_can_take_the_address(old_claim):
    assert not hosts.shows_drain(host(unfit=old_claim), drained=False)
    assert hosts.shows_drain(host(), drained=False)
    assert hosts.shows_drain(host(unfit=old_claim, drained=True), drained=True)
    assert not hosts.shows_drain(host(drained=True), drained=True)


@pytest.mark.parametrize(
    ("left", "why"),
    [(host(), "though a reports no fault; its keepalived's adverts"), (host(unfit="drained"), "on a, drained")],
)
def test_move_of_the_address_is_explained(left, why):
    agents = {"a": AgentContact(left, NOW), "b": AgentContact(host(holds=True), NOW)}
    before = cluster(snapshot={"agents": agents}, vip_holders={VIP: "a"})
    [move] = hosts.address_moves(before.state, hosts.note_holders(before))
    assert why in move.message


def alerts(a, b, changed_ago=9, b_heard_ago=0, listening_for=99):
    agents = {"a": AgentContact(a, NOW, holding_since=NOW - changed_ago), "b": AgentContact(b, NOW - b_heard_ago)}
    s = cluster(snapshot={"agents": agents, "listening_since": NOW - listening_for}, vip_holders={VIP: "a"})
    return [event.kind for event in hosts.conditions(s)]


@pytest.mark.parametrize(
    ("found", "expected"),
    [
        (alerts(host(True), host()), []),
        (alerts(host(True), host(True)), ["address_held_twice"]),
        (alerts(host(True), host(True), changed_ago=1), []),
        (alerts(host(), host()), ["address_unheld"]),
        (alerts(host(True, proxy_healthy=False), host(proxy_healthy=False)), ["proxy_down", "proxy_down", "no_proxy"]),
        (alerts(host(proxy_healthy=False), host(True), b_heard_ago=9), ["proxy_down", "agent_silent"]),
        (alerts(host(True), host(clusters={"main": ClusterReport(problems={"no_writer": "of old"})})), []),
        (alerts(host(), host(), b_heard_ago=9), ["agent_silent"]),
        (alerts(host(True), host(), b_heard_ago=9, listening_for=1), []),
    ],
)
def test_alerts_about_hosts(found, expected):
    assert found == expected


def test_limit_that_is_set_at_run_time_outranks_the_file_for_its_group_alone():
    s = cluster(settings={"reader_groups": {"reports": {"min_readers": 0}}})
    changed, _ = limits.change(s, s.settings, "dba", "default", LimitSettings(max_lag=90))
    groups = membership.in_force(s.settings, changed.state).groups()
    assert [(one.max_lag, one.hard_max_lag) for one in groups.values()] == [(90, 90), (1, 60)]
    with pytest.raises(Refused, match="below a max_lag of 90 s"):
        limits.change(changed, s.settings, "dba", "default", LimitSettings(hard_max_lag=30))
    assert membership.in_force(s.settings, limits.reset(changed, "dba", "default")[0].state) == s.settings


def test_new_primary_keeps_its_readers_until_it_opens():
    promoted = storing(cluster(), primary="db2", epoch=2)
    assert routes.publish(promoted, "db1", hold=True).state.route.readers["db2"] == 1
    assert "db2" not in routes.publish(promoted, "db2").state.route.readers


@pytest.mark.parametrize(
    ("readers", "is_connected", "heard_ago", "is_drained"),
    [
        ({"default": ["db2"]}, True, 0, True),
        ({"default": ["db2", "db3"]}, True, 0, False),
        ({"default": ["db2", "db3"]}, False, 2, False),
        ({}, True, 0, False),
        ({"default": ["db2", "db3"]}, False, 60, True),
    ],
    ids=["gone", "still read", "its agent restarts", "its agent has not read the proxy yet", "the host is long gone"],
)
def test_reader_is_drained_only_once_each_host_has_said_so(readers, is_connected, heard_ago, is_drained):
    report = Report(proxy_healthy=True, holds_vip=True, clusters={"main": ClusterReport(readers=readers)})
    away = {"db3": Maintenance(by="dba", reason="", until=WALL)}
    agents = {"a": AgentContact(report, NOW - heard_ago, connected=is_connected)}
    assert routes.is_drained(cluster(snapshot={"agents": agents}, ackers={}, maintenance=away), "db3") == is_drained
