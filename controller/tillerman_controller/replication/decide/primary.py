"""Which server is the primary, where tillerman did not choose it; and whether the primary has opened."""

from dataclasses import replace

from tillerman_controller.model.primary import Tenure
from tillerman_controller.model.situation import Situation
from tillerman_controller.replication.decide import foreign, history
from tillerman_controller.rules import membership
from tillerman_core.observation import ServerStatus


def find(situation: Situation) -> Situation:
    situation = membership.forget_renamed(foreign.review(situation))
    if membership.identity_clash(situation):
        return situation
    situation = _take_the_writable_one(situation)
    if situation.state.primary not in situation.settings.servers:
        return situation
    situation = _note_opening(membership.note_identities(history.review(situation)))
    return (
        membership.overtake_agents(situation) if writable_roots(situation) == [situation.state.primary] else situation
    )


def writable_roots(situation: Situation) -> list[str]:
    """The writable servers that replicate from no other member."""

    def is_root(status: ServerStatus) -> bool:
        # In Group Replication, an old primary stays writable in a minority, where it can commit nothing.
        if status.group:
            return status.group.serves
        # Another tool may promote a server and leave its old source set.
        stopped = not situation.settings.managed and status.source is not None and status.source.receiver == "stopped"
        return stopped or situation.source_of(status) is None

    return [name for name, status in situation.reachable.items() if not status.read_only and is_root(status)]


def is_zombie(situation: Situation, name: str) -> bool:
    """Whether this is a replaced primary that has neither restarted nor been fenced since."""
    status = situation.status(name)
    if status is None or name not in situation.state.members.unfenced:
        return False
    # If the start time is unknown, semi-sync being on shows the same, because servers start with it off.
    boot = situation.state.members.unfenced[name]
    return status.semi_sync.source_on if boot is None else boot == status.boot


def promoted_by_hand(situation: Situation) -> list[str]:
    """The servers that are writable while the stored primary is not."""
    if (
        not situation.settings.manages_replication
        or situation.state.operation
        or (situation.primary and not situation.primary.read_only)
    ):
        return []
    return [
        name
        for name in situation.others
        if (status := situation.status(name))
        and not (status.read_only or is_zombie(situation, name) or situation.is_left_alone(name))
    ]


def doubt_about(situation: Situation, root: str) -> str | None:
    """Return why the only writable server is not taken as the primary: for example, it may have been replaced."""
    journal, status = membership.newest_journal_epoch(situation), situation.status(root)
    if status is None or not situation.settings.managed:
        return None
    if situation.errant(root) and journal <= situation.state.epoch:
        return "has errant transactions"
    if status.journal_epoch < journal:
        return f"lacks epoch {journal} of the journal, so it has been replaced"
    unseen = [name for name in situation.settings.servers if not situation.status(name)]
    is_followed = root in map(situation.source_of, situation.reachable.values())
    if journal and unseen and not is_followed:
        return f"no replica follows it, and {' or '.join(unseen)} may have replaced it"
    return None


def _take_the_writable_one(situation: Situation) -> Situation:
    """Take the only writable server as the primary, if none is stored or another tool manages the cluster."""
    journal = membership.newest_journal_epoch(situation)
    # A journal that is ahead shows that the store is an old copy.
    if situation.state.primary not in situation.settings.servers or journal > situation.state.epoch:
        situation = situation.with_state(situation.state.without_primary())
    if situation.settings.managed and situation.state.primary is not None:
        return situation
    roots = writable_roots(situation)
    if len(roots) != 1 or roots[0] == situation.state.primary or doubt_about(situation, roots[0]):
        return situation
    state = situation.state.with_primary(roots[0], max(situation.state.epoch, journal) + 1, Tenure())
    return situation.with_state(replace(state, journal_epoch=0, operation=None)).with_parts(
        state.protection.left_alone(),
        replace(state.errant, quarantined=[], former={}),
        replace(state.channels, interrupted={}),
    )


def _note_opening(situation: Situation) -> Situation:
    unfenced = {
        name: boot
        for name, boot in situation.state.members.unfenced.items()
        # Also require semi-sync off, because MySQL shows read_only as on while the SET still waits for commits.
        if name in situation.others
        and not ((status := situation.settled(name)) and status.read_only and not status.semi_sync.source_on)
    }
    situation, tenure = (
        situation.with_parts(replace(situation.state.members, unfenced=unfenced)),
        situation.state.tenure,
    )
    is_back_online = (status := situation.settled(situation.state.primary)) is not None and not status.offline
    is_meant = situation.may_repair and not (promoted_by_hand(situation) or history.bars_writes(situation))
    is_being_opened = situation.primary is not None and not situation.primary_is_open and is_meant
    closed_since = (tenure.closed_since or situation.snapshot.wall) if is_being_opened else None
    return situation.with_parts(
        replace(tenure, closed_since=closed_since, fence_begun=tenure.fence_begun and not is_back_online)
    )
