"""For each kind of alert: what it costs, and what to do next. The runbook has an entry for each."""

from dataclasses import dataclass

# The alert's own text says what was done, so it gets no line about that.
_SAID_ALREADY = ""
_STATUS = "tillerman status {cluster}"
_WATCH = "tillerman status {cluster} --watch"
_EXPLAIN = "tillerman explain {operation}"
_FORECAST = "tillerman explain {cluster}"
_FAILOVER = "tillerman failover {cluster}"
_REBUILD = "tillerman rebuild {cluster} {server}"
_SHOW_ERRANT = "tillerman errant show {cluster} {server}"
_NO_WRITES = "writes fail until there is a writable primary"
_NO_SPARE = "{server} falls behind, and is a worse candidate for a failover"
_NOTHING_YET = "nothing yet"


@dataclass(frozen=True)
class Advice:
    """The texts may name {cluster}, {server} and {operation}."""

    cost: str
    step: str
    commands: tuple[str, ...] = (_STATUS,)
    done: str = "nothing"


def _mend(cost: str, done: str = "nothing") -> Advice:
    """For an alert whose own text names the fix."""
    return Advice(cost, "do as it says above, and check with", done=done)


_NOT_PROMOTED = "nothing was promoted"
_GO_ON = Advice(_NO_WRITES, "bring {server} back, or promote a replica with", (_FAILOVER,), _NOT_PROMOTED)


def _at_a_risk(step: str) -> Advice:
    return Advice(_NO_WRITES, step, (_FAILOVER + " --accept-data-loss",), _NOT_PROMOTED)


_ELSE = "If you cannot, accept the loss and promote the best replica with"
# By the code of the refusal.
REFUSALS = {
    "unprotected": _at_a_risk(f"only {{server}} is sure to have every write, so bring it back with its data. {_ELSE}"),
    "ackers_missing": _at_a_risk(f"bring {{server}} back with its data, or an acker that has not restarted. {_ELSE}"),
    "writes_out_of_reach": _at_a_risk(f"mend the replica that has those writes, as the runbook says. {_ELSE}"),
    "fence_failed": _at_a_risk("make sure yourself that {server} is down, and stays so. Only then promote with"),
    "strands_feed": Advice(
        _NO_WRITES,
        "bring {server} back. Or promote a replica, and then set the feed up there",
        (_FAILOVER + " --strand-feeds",),
        _NOT_PROMOTED,
    ),
    "history_differs": _mend(_NO_WRITES, _NOT_PROMOTED),
    **dict.fromkeys(("paused", "cooldown", "cancelled", "primary_never_seen", "mode_forbids"), _GO_ON),
}
UNMANAGED = Advice(_NO_WRITES, "promote a replica with the tool that manages this cluster, and watch with", (_WATCH,))
NO_SERVER = Advice(
    _NO_WRITES, "start the servers, or mend the controller's way to them. Watch with", (_WATCH,), _NOT_PROMOTED
)
ENDED = Advice("", "nothing, since it has ended. To make sure, run")
REQUEST_REFUSED = Advice("nothing", "nothing: whoever asked was told why. To look, run")

ADVICE = {
    "failover": Advice(
        "",
        "start {server} again. It is fenced and checked, and rejoins by itself if it is clean. For the evidence, run",
        (_EXPLAIN,),
    ),
    "failover_waiting": Advice(
        _NO_WRITES, "wait, or remove what holds the applier up. Follow it with", (_WATCH,), "the failover goes on"
    ),
    "failover_failed": Advice(_NO_WRITES, "see where it stopped with", (_EXPLAIN, _STATUS), _SAID_ALREADY),
    "promotion_refused": Advice(
        _NO_WRITES, "bring {server} back, or mend a replica; the failover then goes on. Look with", done=_NOT_PROMOTED
    ),
    "primary_unreachable": Advice(
        "writes probably fail", "see for yourself whether {server} is dead. If it is, run", (_FAILOVER,), _NOT_PROMOTED
    ),
    "stalled": Advice(
        "commits hang", "mend the cause on {server}. If you cannot, replace it with", (_FAILOVER,), _NOT_PROMOTED
    ),
    "slow_failover_ahead": _mend("nothing yet, but writes would stop for that long if the primary died"),
    "large_commit": _mend("commits hang"),
    "history_broken": Advice(
        "no replica can follow {server}, so there is no failover, and {server} serves the reads",
        "choose one of the ways above. Then watch with",
        (_WATCH,),
        "nothing was promoted, and nothing was erased",
    ),
    "primary_cut_off": _mend("writes fail", "the primary was not moved"),
    "hidden_from_proxy": _mend("{server} serves none of those clients, and is a worse candidate for a failover"),
    "account_unusable": _mend("nothing yet, but {server} might be unprotected as the primary"),
    "no_heartbeat_writer": _mend("nothing yet, but lag would be measured less well with {server} as the primary"),
    "no_writer": _mend(_NO_WRITES),
    "no_primary": _mend("no proxy is told where to write"),
    "primary_read_only": _mend(_NO_WRITES),
    "promoted_by_hand": Advice(
        "the proxies send {server} no writes", "if it was meant, run", ("tillerman adopt {cluster} {server}",)
    ),
    "writes_blocked": _mend("commits hang. None is lost"),
    "unprotected": Advice(
        "if the primary dies now, acknowledged writes may be lost, and it is not replaced unasked",
        "bring a replica back; protection then returns by itself. Watch with",
        (_WATCH,),
        _SAID_ALREADY,
    ),
    "not_ready": Advice(_NOTHING_YET + ", but a dead primary would not be replaced", "see why with", (_FORECAST,)),
    "no_quorum": _mend("writes and reads fail", "nothing: only a person bootstraps"),
    "split_brain": _mend("what is written on the other side is lost when it rejoins", "the writer is not moved"),
    "member_unfit": _mend("the cluster has a member fewer to serve"),
    "not_managed": _mend("there is no repair and no failover", "the proxies follow the one writable server"),
    "consumer_ahead": _mend(
        "that consumer may hold rows that the cluster lacks, and skip later ones", "the server was rewound"
    ),
    "feed_stranded": _mend("the cluster falls behind the feed, and has a replica fewer", "the channel is untouched"),
    "acker_with_channel": _mend("a failover may be refused, or stop that channel with an error"),
    "stray_channel": _mend("{server} is not re-pointed after a promotion"),
    "identity_clash": _mend("there is no repair and no failover"),
    "login_refused": _mend("there is no repair and no failover"),
    "certificate_expires": _mend("nothing until it expires. From then on nothing may fail over"),
    "scheduled_events": _mend("a scheduled event's work may be left undone, or be done on the wrong server"),
    "last_acker": _mend("that server must keep running, and is not promoted"),
    "replication_password": _mend("after a failover, the replicas could not follow the new primary"),
    "semi_sync_missing": _mend("the cluster is unprotected"),
    "server_unreachable": Advice(
        "{server} serves no clients", "start {server}, or mend its network; it rejoins by itself. Watch with", (_WATCH,)
    ),
    "server_error": Advice("{server} cannot be observed", "read the error log of {server}, and check with"),
    "too_many_connections": Advice("new clients of {server} fail", "find who holds its connections, and check with"),
    "clients_refused": Advice("new clients of {server} fail", "check its init_connect and its error log, and then"),
    "offline_mode": Advice("clients of {server} fail", "unless it is meant, turn offline_mode off, and check with"),
    "transaction_read_only": Advice("writes to {server} fail", "unless it is meant, undo it, and check with"),
    "repair_failed": Advice(_NO_SPARE, "mend the cause, and check with", done="the repair is tried again and again"),
    "needs_rebuild": Advice("{server} cannot follow the primary", "replace its data with", (_REBUILD,)),
    "rebuild_waits": Advice(
        "{server} serves no clients and is no candidate", "start mysqld on {server}, and watch with", (_WATCH,)
    ),
    "applier_blocked": Advice(_NO_SPARE, "end what holds it up on {server}, and check with"),
    "applier_error": Advice(_NO_SPARE, "mend the cause and start the applier. Or replace its data with", (_REBUILD,)),
    "applier_stopped": Advice(_NO_SPARE, "start the applier of {server} as said above, and check with"),
    "receiver_error": Advice(_NO_SPARE, "mend the cause; it reconnects by itself. Check with"),
    "quarantined": Advice(
        "{server} serves no clients and is no candidate. The cluster does not have those transactions",
        "read the transactions, and then replace the data of {server} with the primary's",
        (_SHOW_ERRANT, _REBUILD),
        "{server} is kept read-only, and out of replication and the proxies",
    ),
    "errant_transactions": Advice(
        "{server} is no candidate for a promotion",
        "read the transactions, and then do as it says above",
        (_SHOW_ERRANT,),
    ),
    "operation_failed": Advice(
        "writes may have paused for a moment; the cluster is as it says below",
        "see where it stopped with",
        (_EXPLAIN,),
        _SAID_ALREADY,
    ),
    "hook_failed": Advice(
        "its work is not done", "do that by hand. The operation was", (_EXPLAIN,), "it is not run again"
    ),
    "address_moved": Advice(
        "the address's clients had to reconnect", "look at the host that lost it with", done=_SAID_ALREADY
    ),
    "address_held_twice": _mend("clients may be cut off at any moment"),
    "address_unheld": _mend("no client gets through"),
    "no_proxy": Advice("no client gets through", "restart a proxy; its agent then puts the routing right. Check with"),
    "no_server": Advice("that host's clients fail", "promote nothing on its word. Check its network, and there run"),
    "proxy_down": Advice(
        "its clients were cut off",
        "restart that proxy; its agent then puts the routing right. Check with",
        done="the host gives the floating IP up, if another is fit",
    ),
    "agent_silent": _mend("that host may send clients to the wrong server"),
    "keepalived_down": _mend("one host fewer can hold the floating IP"),
    "agent_paused": _mend("that host may send clients to the wrong server"),
    "writer_pinned": _mend("that host follows no failover"),
    "edit_reverted": _mend("the edit is gone", _SAID_ALREADY),
    "proxy_error": _mend("that host may send clients to the wrong server"),
    "proxy_setup": _mend(_NOTHING_YET),
    "reader_group_unmatched": _mend("that group's readers do not follow lag"),
    "controls_unreadable": _mend("a new pause, pin or drain is not taken up"),
    "agent_login_refused": _mend("that host cannot measure lag"),
    "journal_unreadable": _mend(_NOTHING_YET),
    "heartbeat_stale": _mend("lag is less exact, and ProxySQL's own lag check is off", _SAID_ALREADY),
    "heartbeat_too_slow": _mend("fit replicas may be drained"),
    "backstop_off": _mend("if the agent dies, a lagging replica goes on serving"),
    "no_fit_reader": Advice("reads load the primary, or fail", "see why the replicas lag with", done=_SAID_ALREADY),
    "reload_failed": Advice(
        "the new settings are not in force, and that daemon may not start again",
        "correct the file and reload again. Check with",
        done="the old settings stay",
    ),
    "controller_down": _mend("one controller fewer can take over", "the others lead its clusters"),
    "store_unavailable": Advice(
        "this controller promotes and repairs nothing. Traffic flows",
        "mend the store; all then goes on by itself. To see the servers meanwhile, run",
        ("tillerman status",),
        "the proxies keep their last route, and still follow lag",
    ),
    "controller_unreachable": Advice(
        "nothing fails over, and nothing is repaired",
        "start the controller, or mend the way to it. On a proxy host, see what it has with",
        ("tillerman agent status",),
        "the proxies keep their last route, and still follow lag",
    ),
}
# Writes have stopped, and no controller can tell of it.
PAGES_OF_AN_AGENT = ("writes_blocked", "no_writer", "no_server")
# These are side effects of another problem, and add little to its alert.
ECHOES = ("not_ready", "heartbeat_stale", "heartbeat_too_slow", "receiver_error", "no_fit_reader", "backstop_off")


def entry_of(kind: str) -> str:
    if kind.endswith(("_failed", "_rolled_back")) and kind not in ADVICE:
        return "failover_failed" if kind.startswith("failover") else "operation_failed"
    return kind if kind in ADVICE else "notices"


def of(kind: str) -> Advice:
    """The advice for a kind of alert, or general advice for an unknown kind, such as a newer agent may report."""
    return ADVICE.get(entry_of(kind), _mend(""))
