"""What the controller can find wrong, in words. `advice.py` says what each costs, and what to do next."""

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
    SESSIONS_READ_ONLY = (
        "transaction_read_only",
        "page",
        "new sessions on {server} cannot write. To undo that, run SET GLOBAL TRANSACTION READ WRITE on it",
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
    CLIENTS_REFUSED = ("clients_refused", "warning", "{server} turns new connections from {hosts} away: {refusal}")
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
        "{server} has a backlog, and its applier was stopped by someone, or by an error before a promotion; {fix}",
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
