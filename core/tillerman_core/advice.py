"""The words of each alert: what is wrong, what it costs, and what to do next. The runbook has an entry for each."""

from dataclasses import dataclass
from enum import Enum

from tillerman_core.refusals import Refusal
from tillerman_core.settings.values import Severity


class Condition(Enum):
    """Something that the controller finds wrong for as long as it lasts: its kind, its severity, and its message."""

    def __init__(self, kind: str, severity: Severity, message: str) -> None:
        self.kind, self.severity, self.message = kind, severity, message

    # The cluster
    NOT_MANAGED = (
        "not_managed",
        "page",
        '{why}. It is followed, and nothing fails over. Mend that, or set mode = "follow"',
    )
    IDENTITY_CLASH = ("identity_clash", "page", "{clash}. Nothing is changed until then")
    NOT_READY = ("not_ready", "warning", "the cluster could not fail over now: {faults}")
    LOGIN_REFUSED = ("login_refused", "page", "{servers} refused the account {user!r}: {failure}; {fix}")
    CERTIFICATE_EXPIRES = ("certificate_expires", "warning", "{warning}")
    CERTIFICATE_EXPIRES_SOON = ("certificate_expires", "page", "{warning}")
    RELOAD_FAILED = ("reload_failed", "warning", "{error}")
    CONTROLLER_DOWN = ("controller_down", "warning", "the controller at {url} is down, and {left} remain(s); start it")
    NO_PRIMARY = ("no_primary", "page", "there is no primary to follow: {found}. Make exactly one server writable")
    NO_PRIMARY_TO_WATCH = ("no_primary", "warning", NO_PRIMARY[2])
    NO_MAJORITY = (
        "no_quorum",
        "page",
        "{primary} sees no majority of its group, and no other primary answers. Restore the group's quorum",
    )

    # The primary
    NOT_PROMOTED = (
        "promotion_refused",
        "page",
        "the primary is dead and nothing is promoted: {refusal}. Evidence: {evidence}",
    )
    PRIMARY_UNREACHABLE = ("primary_unreachable", "page", "{evidence}. {outlook}")
    HISTORY_BROKEN = ("history_broken", "page", "{how}. {effect}, and no replica can follow it. {ways_on}")
    PROMOTED_BY_HAND = ("promoted_by_hand", "page", Refusal.PROMOTED_BY_HAND.cause)
    MADE_READ_ONLY = (
        "primary_read_only",
        "page",
        "someone has made the primary, {server}, read-only. To undo that, run SET GLOBAL read_only = 0 on it",
    )
    READ_ONLY_DURING_PAUSE = (
        "primary_read_only",
        "page",
        "{server} has restarted, and stays read-only during the pause; run `tillerman resume {cluster}`",
    )
    PRIMARY_OFFLINE = (
        "offline_mode",
        "page",
        "{server} turns applications away. To undo that, run SET GLOBAL offline_mode = 0 on it",
    )
    WILL_NOT_OPEN = ("no_writer", "page", "{cause}. If that cannot be mended, run `tillerman failover {cluster}`")
    STALLED = ("stalled", "page", "{cause}. If that cannot be mended, run `tillerman failover {cluster}`")
    STALLED_AND_NOT_LEFT = (
        "stalled",
        "page",
        "{cause}. It is not replaced unasked: {refusal}. If the disk cannot be mended, run "
        "`tillerman failover {cluster}`",
    )
    CUT_FROM_PROXIES = (
        "primary_cut_off",
        "page",
        "{evidence}, so no client can write{outlook}. Mend the network, or run "
        "`tillerman switchover {cluster} --cut-clients`",
    )
    SLOW_FAILOVER_AHEAD = (
        "slow_failover_ahead",
        "warning",
        "a failover now would stop writes for about {seconds} s, because {server} has {left} transaction(s) to apply",
    )
    LARGE_COMMIT = (
        "large_commit",
        "warning",
        "commits on {server} wait for its disk, behind a transaction that ran for long. It is given time to end",
    )
    STALLED_UNMANAGED = ("stalled", "page", "{cause}")
    COMMITS_WAIT_UNMANAGED = (
        "writes_blocked",
        "page",
        "commits on {server} wait for an acknowledgement, and tillerman does not manage semi-sync in this cluster. "
        "Bring a replica back. Failing that, run SET GLOBAL {switch} = 0 on the primary, and writes go on without one",
    )
    COMMITS_WAIT_DURING_PAUSE = (
        "writes_blocked",
        "page",
        "commits on {server} wait for an acknowledgement, and tillerman is paused until `tillerman resume {cluster}`. "
        "Bring a replica back",
    )
    COMMITS_WAIT_UNDER_BLOCK = (
        "writes_blocked",
        "page",
        "commits on {server} wait for an acknowledgement, and without_ackers is block. Bring a replica back",
    )
    NO_SEMI_SYNC_PLUGINS = (
        "semi_sync_missing",
        "warning",
        "{server} lacks the semi-sync plugins; load semisync_source.so and semisync_replica.so",
    )
    TOO_MANY_ACKS = (
        "semi_sync_missing",
        "warning",
        "{server} is MariaDB, which waits for one replica only; set acks = 1",
    )

    # Any server
    UNREACHABLE = ("server_unreachable", "warning", "{server} is unreachable: {failure}")
    SERVER_ERROR = ("server_error", "warning", "{server} is alive, but answers with an error: {failure}")
    HIDDEN_FROM_PROXY = (
        "hidden_from_proxy",
        "warning",
        "{server} answers the controller, and not {hosts}; mend the network or the firewall between them",
    )
    ACCOUNT_UNUSABLE = (
        "account_unusable",
        "warning",
        "{server} {fault} after a failover. Set that account up on the primary, so that every replica gets it",
    )
    NO_HEARTBEAT_WRITER = (
        "no_heartbeat_writer",
        "warning",
        "no pt-heartbeat is connected to {server}; on its host, run `systemctl enable --now tillerman-heartbeat`",
    )
    TOO_MANY_CONNECTIONS = (
        "too_many_connections",
        "warning",
        "{server} is alive, but has too many connections and refuses new clients",
    )
    REPAIR_FAILED = ("repair_failed", "warning", "{server} could not be put right: {error}")
    OFFLINE = ("offline_mode", "warning", PRIMARY_OFFLINE[2])
    EVENTS_NOT_STARTED = (
        "scheduled_events",
        "warning",
        "{events} could not be started on {server}: {error}. If its scheduler is off, run SET GLOBAL event_scheduler = "
        "ON. Otherwise `tillerman doctor --fix` grants what tillerman needs for that",
    )
    EVENTS_ASTRAY = (
        "scheduled_events",
        "warning",
        "{events} still runs on {server}, which is not the primary: {error}. `tillerman doctor --fix` grants what "
        "tillerman needs for that",
    )
    EVENTS_WOULD_NOT_FOLLOW = (
        "scheduled_events",
        "warning",
        "the events of {server} would not follow a promotion, since {problem}. `tillerman doctor --fix` grants what "
        "tillerman needs for that",
    )

    # Replicas
    NEEDS_REBUILD = (
        "needs_rebuild",
        "warning",
        "{server} needs a rebuild: {reason}. Run `tillerman rebuild {cluster} {server}{flag}`",
    )
    WORK_WAITS = ("rebuild_waits", "warning", "{server} {work}, and that waits for its mysqld to be started")
    APPLIER_BLOCKED = ("applier_blocked", "warning", "{server} has a backlog, and applies nothing: {state}")
    APPLIER_IS_RETRIED = (
        "applier_blocked",
        "warning",
        "the applier of {server} has stopped for a cause that can pass, and is started again and again: {error}",
    )
    APPLIER_ERROR = ("applier_error", "warning", "the applier of {server} has stopped: {error}")
    APPLIER_MISSES_BEAT = (
        "applier_error",
        "warning",
        "the applier of {server} has stopped: {error}. Repair gives it the primary's heartbeat row, and starts it "
        "again",
    )
    APPLIER_STOPPED = (
        "applier_stopped",
        "warning",
        "someone has stopped the applier of {server}, and it has a backlog; {fix}",
    )
    RECEIVER_ERROR = ("receiver_error", "warning", "{server} cannot receive: {error}")
    QUARANTINED = ("quarantined", "warning", "{server} is quarantined: it has {gtids}, which {primary} lacks. {advice}")
    ERRANT = (
        "errant_transactions",
        "warning",
        "{server} has errant transactions, and will not be promoted: {gtids}. {advice}",
    )
    LAST_ACKER = (
        "last_acker",
        "warning",
        "{server} is no longer in the settings file, and stays until another replica acknowledges. To go on "
        "unprotected, run `tillerman server remove {cluster} {server} --accept-data-loss`",
    )
    PASSWORD_REFUSED = (
        "replication_password",
        "warning",
        "{primary} refuses the settings' password for {account!r}, so {server} keeps its old one. Run ALTER USER on "
        "the primary, or correct replication_password and reload",
    )
    FEED_STRANDED = (
        "feed_stranded",
        "warning",
        "{feeds} stayed on {server}, so it no longer feeds the cluster, and {server} does not rejoin; {fix}",
    )
    ACKER_WITH_CHANNEL = (
        "acker_with_channel",
        "warning",
        "{server} acknowledges commits, and runs an outside channel, which the next promotion would break. Stop that "
        "channel until it is no acker, and start it again",
    )
    STRAY_CHANNEL = (
        "stray_channel",
        "warning",
        "{server} replicates from a member on the channel {channel!r}, which is not tillerman's; give {server} "
        'channel = "{channel}", or remove it',
    )

    # Galera
    NO_QUORUM = ("no_quorum", "page", "{advice}")
    SPLIT_BRAIN = (
        "split_brain",
        "page",
        "there are two primary components, and their data diverges: {places}. The clients stay with {writer}. Stop "
        "the other side, save what was written there, and let it join afresh",
    )
    NO_MEMBER_TO_WRITE = ("no_primary", "page", "there is no writer: {fault}. Make one member synced and writable")
    MEMBER_CUT_OFF = (
        "member_unfit",
        "warning",
        "{server} is non-primary, and gets no traffic; mend its network to the others; it rejoins by itself",
    )
    NO_MEMBER = (
        "member_unfit",
        "warning",
        "{server} is no member of Galera, and gets no traffic; set its wsrep_provider, or take it out of the settings",
    )
    WRITER_UNFIT = ("member_unfit", "warning", "{evidence}, and still the writer; run `tillerman switchover {cluster}`")
    WRITER_UNREACHABLE = (
        "primary_unreachable",
        "page",
        "{server} does not answer, yet Galera keeps it in its view{advice}",
    )
    FLOW_CONTROL = (
        "writes_blocked",
        "page",
        "commits on {server} stand still: {slowest} has {queued} transactions to apply; free it, or SET GLOBAL "
        "wsrep_desync = ON there",
    )
    COMMITS_STAND_STILL = ("writes_blocked", "page", "commits on {server} stand still: they wait for {cause}")

    # Proxy hosts. An agent words the other problems of its host itself.
    PROXY_DOWN = ("proxy_down", "warning", "the proxy on {host} does not answer")
    AGENT_SILENT = (
        "agent_silent",
        "warning",
        "the agent of {host} is silent. If its proxy runs, it keeps its last route, and follows neither lag nor a "
        "failover; restart the agent, or mend the way to it",
    )
    NO_PROXY = ("no_proxy", "page", "no proxy answers ({hosts}), so no client gets through")
    ADDRESS_HELD_TWICE = (
        "address_held_twice",
        "page",
        "{hosts} each hold the address {vip}, so they do not hear one another. Let VRRP (IP protocol 112) pass "
        "between them",
    )
    ADDRESS_UNHELD = (
        "address_unheld",
        "page",
        "no host holds the address {vip}, so no client gets through. Start keepalived on one",
    )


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
    "offline_mode": Advice("clients of {server} fail", "unless it is meant, turn offline_mode off, and check with"),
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
