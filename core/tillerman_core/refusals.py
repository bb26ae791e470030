"""Every refusal of the controller's, with its words. A decision names one, and gives the facts that it quotes."""

from enum import Enum

from tillerman_core.errors import Refused
from tillerman_core.wording import Subject, fill_in

# The REST API also gives these facts as fields of its answer.
_FIELDS = ("server", "errant", "operation")
_GO_ON_NOW = "To go on now, run `tillerman failover {cluster}`"


class Refusal(Enum):
    """Each has a code, which is stable and listed in the manual; then its cause, and how to go on."""

    def __init__(self, code: str, cause: str, way_on: str = "") -> None:
        self.code, self.cause, self.way_on = code, cause, way_on

    def __call__(self, subject: Subject | None = None, /, **facts: object) -> Refused:
        texts = (fill_in(text, subject, facts) for text in (self.cause, self.way_on))
        return Refused(self.code, *texts, **{key: str(facts[key]) for key in _FIELDS if key in facts})

    def around(self, inner: Refused, subject: Subject | None = None, /, **facts: object) -> Refused:
        """Say more about another refusal, whose words are {inner}. The result keeps that one's code."""
        return Refused(inner.code, fill_in(self.cause, subject, facts | {"inner": inner}))

    # The cluster
    NOT_MANAGED = ("not_managed", "{why}")
    MODE_CHANGES_NO_SERVER = (
        "mode_forbids",
        '{cluster} is in {mode} mode, which changes no server; set mode = "manual" or "auto"',
    )
    MODE_IS_MANUAL = ("mode_forbids", "the mode is manual; run `tillerman failover {cluster}`")
    MODE_IS_NOT_AUTO = ("mode_forbids", "{outlook}")
    OPERATION_IS_RUNNING = ("operation_in_progress", "a {kind} is still running; wait for operation {operation}")
    CONTROLLER_IS_BUSY = ("operation_in_progress", "other requests keep the controller busy; try again")
    NO_PRIMARY = ("no_primary", "the primary of {cluster} is not known yet; make exactly one server writable")
    PLAN_OUTDATED = (
        "plan_outdated",
        "that plan was made in epoch {planned_in}, and {cluster} is now in epoch {epoch}, with {primary} as its "
        "primary. Look at a new plan first",
    )
    UNKNOWN_SERVER = ("unknown_server", "{cluster} has no server {server!r}; its servers are {servers}")
    IDENTITY_CLASH = ("identity_clash", "{clash}")
    PAUSED = ("paused", "{by} has paused tillerman {until}", _GO_ON_NOW)
    FAILOVER_WAS_CANCELLED = ("cancelled", "{by} has cancelled the failover", _GO_ON_NOW)
    COOLDOWN = (
        "cooldown",
        "the failover cooldown lasts until {ends:%H:%M:%S} UTC, or `tillerman cooldown clear {cluster}`",
        _GO_ON_NOW,
    )
    MOVE_COOLDOWN = (
        "cooldown",
        "it has only just taken over from another sick primary. That cooldown lasts until {ends:%H:%M:%S} UTC, or "
        "`tillerman cooldown clear {cluster}`",
    )
    MOVES_WERE_UNDONE = (
        "cooldown",
        "{count} tries to leave it were undone; `tillerman cooldown clear {cluster}` allows more",
    )
    NO_ERRANT_CHECK = (
        "not_managed",
        "{cluster} is not checked for errant transactions, since it is no plain GTID replication",
    )
    CANCELLED = ("cancelled", "{by} cancelled it")
    OPERATION_ENDED = ("operation_ended", "operation {operation} has ended already")
    PAST_COMMIT_POINT = ("past_commit_point", "{server} is the primary already, so the {kind} can only be finished")
    HOOK_FAILED = ("hook_failed", "before_promotion failed: {error}")

    # Any promotion
    NOT_ELIGIBLE = ("target_not_eligible", "{server} {obstacle}")
    NO_CANDIDATE = ("no_candidate", "no replica can be promoted: {obstacles}{way_on}")
    ERRANT_CANDIDATE = (
        "errant_transactions",
        "{server} has errant transactions: {errant}. {advice}. To promote it regardless, name it and add "
        "`--accept-errant '{errant}'`",
    )
    ERRANT_CHECK_STALE = ("errant_check_stale", "{server} has changed since its errant check")
    CANDIDATE_NEEDS_REBUILD = ("target_not_eligible", "{server} needs a rebuild: {why}")
    CANDIDATE_IS_HALF_REBUILT = ("target_not_eligible", "a rebuild of {server} has not finished")
    CANDIDATE_LACKS_WRITES = ("writes_out_of_reach", "the candidate has not applied {missing}, which {server} received")
    STRANDS_FEED = (
        "strands_feed",
        "{effect}, since tillerman moves no outside channel. To go on, run `tillerman {kind} {cluster} "
        "--strand-feeds`; to allow it always, set strand_feeds in [clusters.{cluster}]",
    )
    APPLIER_STOPPED = ("applier_stopped", "the applier of {server} is not running: {cause}")
    CATCH_UP_FAILED = ("catch_up_failed", "{server} cannot get the rest: {error}")
    PROMOTED_BY_HAND = (
        "promoted_by_hand",
        "{writable} is writable and the primary, {primary}, is not, so someone may have promoted it. If so, run "
        "`tillerman adopt {cluster} {server}`; if not, make it read-only",
    )

    # A failover
    PRIMARY_ALIVE = (
        "primary_alive",
        "the primary, {primary}, {heard}. To move a working primary, run `tillerman switchover {cluster}`",
    )
    PRIMARY_IS_BACK = ("primary_alive", "{primary} is back, and resumes")
    PRIMARY_NEVER_SEEN = (
        "primary_never_seen",
        "{primary} was never seen alive, so the replicas can only be compared with one another. To go on, run "
        "`tillerman failover {cluster}`",
    )
    HISTORY_IS_BROKEN = ("unprotected", "{how}")
    ASYNCHRONOUS = ("unprotected", "replication is asynchronous")
    FEED_SHARES_DOMAIN = ("unprotected", "{disorder}")
    UNPROTECTED = ("unprotected", "the cluster is unprotected ({why})")
    DIED_BETWEEN_BINLOGS = ("unprotected", "{primary} never began its next binlog, and may have committed without one")
    BINLOG_CLOSED_BEFORE_FAILOVER = (
        "unprotected",
        "{server} has stopped writing its binlog, so no replica has its last writes",
    )
    ACKERS_MISSING = ("ackers_missing", "{needed} of the ackers {ackers} are needed, but {states}")
    WRITES_OUT_OF_REACH = (
        "writes_out_of_reach",
        "only {server} has {gtids}, which may have been acknowledged, and it {obstacle}. To go on regardless, run "
        "`tillerman failover {cluster} --accept-data-loss`",
    )
    COULD_LOSE_WRITES = (
        "unprotected",
        "acknowledged writes could be lost: {inner}.{gaps} To go on regardless, run `tillerman failover {cluster} "
        "--accept-data-loss`",
    )
    NO_BETTER_PLACE = ("no_candidate", "too few sound replicas are left to protect the writes of {server}")
    FENCE_FAILED = (
        "fence_failed",
        "{server} could not be fenced: {error}",
        "To go on regardless, run `tillerman failover {cluster} --accept-data-loss`",
    )

    # A switchover
    NO_PRIMARY_TO_SWITCH_FROM = (
        "primary_unavailable",
        "a switchover needs a working primary, and {primary} is not. See `tillerman failover {cluster} --dry-run`",
    )
    PRIMARY_DOES_NOT_ANSWER = ("primary_unavailable", "{primary}: {error}")
    PRIMARY_STALLED = ("primary_stalled", "{cause}. See `tillerman failover {cluster} --dry-run`")
    PRIMARY_BUSY = ("primary_busy", "on {primary}, {blockers}. Try again when that has ended")
    PRIMARY_AND_CLIENTS_BUSY = ("primary_busy", "{inner}. Also, {more}")
    PRIMARY_IS_BEING_COPIED = (
        "rebuild_in_progress",
        "{server} is being rebuilt; wait for operation {operation}",
    )
    AGENT_PAUSED = (
        "agent_paused",
        "{agents}, so its clients could not write after a switchover. Run `tillerman agent resume` or "
        "`unpin-writer` there",
    )
    SCHEMA_CHANGE_IS_COPYING = (
        "schema_change_running",
        "{tool} is copying rows into {copy}, and a switchover would break it. Let it end, or wait for that with "
        "--wait-until-quiet",
    )
    SCHEMA_CHANGE_MAY_RUN = (
        "schema_change_running",
        "{copy} shows that {tool} is at work, and a switchover would break it. Let it end, or wait for that with "
        "--wait-until-quiet. If that run is over, {left}, or add --cut-clients",
    )
    SESSIONS_IN_THE_WAY = (
        "sessions_in_the_way",
        "these sessions cannot be moved to another primary: {sessions}. End them, wait for that with "
        "--wait-until-quiet, or add --cut-clients",
    )
    CANDIDATE_DOES_NOT_REPLICATE = ("target_not_eligible", "{server} is not replicating")
    CANDIDATE_LAGS = (
        "target_lagging",
        "{server} is {lag:.1f} s behind, and writes would be held until it caught up; try again later",
    )
    CANDIDATE_DID_NOT_CATCH_UP = ("target_lagging", "{progress}")
    DRAIN_TIMEOUT = (
        "drain_timeout",
        "after {seconds:g} s, clients still use {server}: {clients}. End them, or add --cut-clients",
    )
    BINLOG_CLOSED_BEFORE_SWITCHOVER = (
        "primary_unavailable",
        "{server} has stopped writing its binlog, so no replica has its last writes",
    )
    RECEIVER_NOT_STOPPED = ("target_not_eligible", "the receiver of {server} could not be stopped")
    PRIMARY_STILL_WRITTEN = ("primary_still_written", "{server} restarted or took a write after it was made read-only")

    # An adoption
    NOT_PROMOTED_BY_HAND = (
        "target_not_eligible",
        "{server} {fault}; `adopt` is for a server that someone has made writable",
    )
    OLD_PRIMARY_IS_WRITABLE = (
        "primary_alive",
        "the primary, {primary}, may still take writes; make it read-only first",
    )
    READ_ONLY_AGAIN = ("target_not_eligible", "{server} is read-only again")
    ADOPTED_LACKS_WRITES = (
        "writes_out_of_reach",
        "{server} lacks {missing}. To go on regardless, add --accept-data-loss",
    )
    ADOPTED_WROTE_TOO_EARLY = (
        "writes_out_of_reach",
        "{server} wrote {gtid} before it had applied all that it received, and MariaDB's replicas may skip such a "
        "write for good. To go on, add --accept-data-loss, and then rebuild every other server",
    )

    # Errant transactions
    NO_PRIMARY_TO_COMPARE_WITH = ("primary_unavailable", "a repair needs a working primary to compare with")
    SERVER_DOES_NOT_ANSWER = ("server_unreachable", "{server} does not answer")
    ONLY_A_REBUILD_MENDS = ("nothing_to_repair", "only a rebuild mends {server}: {why}")
    NOTHING_TO_REPAIR = ("nothing_to_repair", "{server} has no errant transactions")
    ERRANT_SET_GROWING = ("errant_set_growing", "{advice}")
    ERRANT_CHANGED_DATA = (
        "errant_changed_data",
        "the errant transactions of {server} may have changed data, so a repair must name them. {advice}",
    )
    ERRANT_SET_DIFFERS = (
        "errant_set_differs",
        "the errant set of {server} is {errant}; a repair must name exactly that set",
    )
    ERRANT_SET_TOO_LARGE = (
        "errant_set_too_large",
        "a repair covers at most {limit:,} transactions; rebuild {server} instead",
    )
    NO_SUCH_ERRANT_SET = ("errant_set_differs", "no server has the errant set '{gtids}': {found}")
    BINLOGS_UNREADABLE = ("server_unreachable", "the binlogs of {server} could not be read: {cause}")
    REPAIR_LOST_A_SERVER = ("server_unreachable", "{server} or the primary has stopped answering")
    STILL_ERRANT = ("errant_transactions", "{server} still has errant transactions: {left}")

    # A rebuild
    REBUILD_DURING_PAUSE = ("paused", "a rebuild needs repair to be on; run `tillerman resume {cluster}`")
    REBUILD_OF_PRIMARY = ("server_is_primary", "{server} is the primary; switch over first")
    REBUILD_IS_RUNNING = ("rebuild_in_progress", "{server} is being rebuilt; see operation {operation}")
    IS_BEING_COPIED = ("rebuild_in_progress", "{server} is being copied to {recipient}; wait for operation {operation}")
    UNFIT_DONOR = ("unfit_donor", "{server} cannot be copied, since it {obstacle}; name another server, or none")
    NO_PRIMARY_TO_COPY = ("primary_unavailable", "a rebuild needs a working primary to copy from")
    SERVER_IS_NOT_STARTED = ("server_unreachable", "{server} does not answer; start it first")
    SERVER_REFUSES = ("server_unreachable", "{server} runs, and {why}; mend the account {user!r} there first")
    HAS_OUTSIDE_CHANNEL = (
        "has_outside_channel",
        "a rebuild would erase the channel of {server} from {host}, and all that it has brought; remove that "
        "channel first",
    )
    NO_CLONE_PLUGIN = ("no_rebuild_command", "MariaDB has no clone plugin; set rebuild_command in [clusters.{cluster}]")
    NO_CLONE_OVER_IPV6 = (
        "no_rebuild_command",
        "MySQL cannot clone from an IPv6 address; give {primary} a name as its replication_host, or set "
        "rebuild_command",
    )
    RELEASE_SERIES_DIFFER = (
        "release_series_differ",
        "{server} runs MySQL {ours} and the primary {theirs}, and a clone cannot cross release series; start "
        "{server} on {theirs} first",
    )
    CANNOT_BE_SAVED = (
        "not_saved",
        "what only {server} has cannot be told from its GTIDs, and so cannot be saved: {why}. To erase it, add "
        "--accept-data-loss",
    )
    NOT_SAVED = ("not_saved", "{gtids} could not be saved: {fault}. To go on, add --accept-data-loss")
    COPY_DIVERGED = ("copy_diverged", "the copy has {extra}, which {primary} lacks; was it replaced meanwhile?")
    REBUILD_TIMEOUT = ("rebuild_timeout", "rebuild_timeout ran out while {waiting}")

    # A rewind
    REWIND_DURING_PAUSE = ("paused", "a rewind needs repair to be on; run `tillerman resume {cluster}`")
    CANNOT_REWIND = (
        "cannot_rewind",
        "{server} cannot be rewound: {obstacle}",
        "Run `tillerman rebuild {cluster} {server}`",
    )
    CLIENTS_MAY_KNOW = ("cannot_rewind", "clients may have been told OK for {gtids}: {sign}")
    REWOUND_ROWS_DIFFER = ("rows_differ", "after the rewind, a row of {table} differs from the primary's")

    # Servers that leave or join
    PRIMARY_CANNOT_LEAVE = ("server_is_primary", "{server} is the primary; first run `tillerman switchover {cluster}`")
    LEAVING_DURING_PAUSE = ("paused", "{server} cannot leave during a pause; run `tillerman resume {cluster}`")
    NOT_IN_MAINTENANCE = ("not_in_maintenance", "{server} is not in maintenance")
    REMOVAL_DURING_REBUILD = ("rebuild_in_progress", "{server} is being rebuilt; cancel that first")
    LAST_ACKER_UNDER_BLOCK = (
        "last_acker",
        "without {server} no commit could be acknowledged, and without_ackers is block",
    )
    LAST_ACKER = (
        "last_acker",
        "without {server} the cluster is unprotected; to go on regardless, add --accept-data-loss",
    )
    LISTED_OTHERWISE = (
        "server_exists",
        "the settings file lists {server} with another {keys}, and its entry counts; choose another name, or edit "
        "the file",
    )
    SERVER_EXISTS = ("server_exists", "{cluster} has that server already, as {other} at {address}")
    NO_REPLICATION_ACCOUNT = (
        "no_replication_account",
        "an added server needs --replication-user, and the replication_password of [clusters.{cluster}]; set "
        "those, or add it to the settings file",
    )
    SITE_MISMATCH = ("site_mismatch", "every server has a site, or none has; {fix}")
    TOO_MANY_SERVERS = ("too_many_servers", "a cluster has at most {limit} servers")
    NEW_SERVER_UNREACHABLE = ("server_unreachable", "{server}: {error}. It needs the account {user!r}")
    NO_PRIMARY_TO_JOIN = ("primary_unavailable", "a server can be added only to a working primary")
    NEW_SERVER_IS_WRITABLE = ("server_writable", "{server} is writable, so it may be in use; make it read-only first")
    NEW_SERVER_IS_HALF_REBUILT = ("half_rebuilt", "{server} cannot follow: {reason}. To erase its data, add --rebuild")
    NEW_SERVER_IS_ERRANT = (
        "errant_transactions",
        "{server} cannot follow: it has {errant}, which {primary} lacks. To erase its data, add --rebuild",
    )
    ADDITION_DURING_PAUSE = (
        "paused",
        "{server} needs a rebuild, since {reason}; first run `tillerman resume {cluster}`",
    )

    # Galera
    NO_OTHER_MEMBER = ("no_candidate", "no other member can be the writer: {obstacles}")
    NO_QUORUM = ("no_quorum", "{advice}")
    WRITER_CAN_COMMIT = (
        "primary_alive",
        "{server} can still commit. To move the writer, run `tillerman switchover {cluster}`",
    )
    HISTORY_DIFFERS = (
        "history_differs",
        "acknowledged writes could be lost: {doubt}. To go on regardless, run `tillerman failover {cluster} --to "
        "SERVER --accept-data-loss`",
    )
    NO_WRITER_TO_SWITCH_FROM = (
        "primary_unavailable",
        "a switchover needs a working writer, and {primary} is not. See `tillerman failover {cluster} --dry-run`",
    )
    MEMBER_IS_NOT_SYNCED = ("target_not_eligible", "{server} is a {state}; wait until it is synced")
    GALERA_REPAIRS_ITSELF = ("not_for_galera", "{cluster} is Galera, which repairs and rebuilds its members itself")
    GALERA_ADDS_MEMBERS_ITSELF = ("not_for_galera", "let it join Galera, add it to the settings file, and reload")
    GALERA_HAS_NO_ERRANT_CHECK = (
        "not_for_galera",
        "{cluster} is not checked for errant transactions, since it is Galera",
    )

    # Proxy hosts and readers
    AGENT_NOT_CONNECTED = ("agent_silent", "the agent of {host} is not connected; restart it")
    AGENT_DOES_NOT_ANSWER = (
        "agent_silent",
        "the agent of {host} does not answer; it may yet act, so look at `tillerman status`",
    )
    AGENT_SILENT = ("agent_silent", "the agent of {host} is silent; restart it")
    AGENT_FAILED = ("agent_failed", "{host}: {error}")
    UNKNOWN_ADDRESS = ("unknown_address", "there is no one floating IP to move: {found}")
    NO_ONE_HOLDER = ("no_one_holder", "{holders} holds {address}; see `tillerman status`")
    PREFERRED_HOLDER = (
        "preferred_holder",
        "the address would return to {host}, its preferred holder; run `tillerman vip drain {host}`",
    )
    NO_FIT_HOST = ("no_fit_host", "no host is fit to take the address from {holder}: {reasons}")
    LIMITS_INCONSISTENT = (
        "limits_inconsistent",
        "hard_max_lag would be {hard_max_lag:g} s, below a max_lag of {max_lag:g} s; change both",
    )
    UNKNOWN_GROUP = ("unknown_group", "{cluster} has no reader group {group!r}; it has {groups}")

    # The store
    STORE_NOT_EMPTY = (
        "store_not_empty",
        "the store has {clusters} already; stop every controller, and move it away or choose another",
    )
