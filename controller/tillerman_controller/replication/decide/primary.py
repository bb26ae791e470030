"""Which server is the primary, where tillerman did not choose it; and whether the primary has opened."""

from dataclasses import replace

from tillerman_controller.model.primary import Tenure
from tillerman_controller.model.situation import Situation
from tillerman_controller.replication.decide import foreign, history
from tillerman_controller.rules import membership
from tillerman_core.observation import ServerStatus


def find(s: Situation) -> Situation:
    s = membership.forget_renamed(foreign.review(s))
    if membership.identity_clash(s):
        return s
    s = _take_the_writable_one(s)
    if s.state.primary not in s.settings.servers:
        return s
    s = _note_opening(membership.note_identities(history.review(s)))
    return membership.overtake_agents(s) if writable_roots(s) == [s.state.primary] else s


def writable_roots(s: Situation) -> list[str]:
    """The writable servers that replicate from no other member."""

    def is_root(status: ServerStatus) -> bool:
        # A group's old primary stays writable in a minority, where it can commit nothing.
        if status.group:
            return status.group.serves
        # Another tool may promote a server and leave its old source set.
        stopped = not s.settings.managed and status.source is not None and status.source.receiver == "stopped"
        return stopped or s.source_of(status) is None

    return [
        name for name in s.settings.servers if (status := s.status(name)) and not status.read_only and is_root(status)
    ]


def is_zombie(s: Situation, name: str) -> bool:
    """A replaced primary that is still the process which was replaced, and was never fenced."""
    status = s.status(name)
    if status is None or name not in s.state.members.unfenced:
        return False
    # Servers boot with semi-sync off, so that tells it too where the start time is not known.
    boot = s.state.members.unfenced[name]
    return status.semi_sync.source_on if boot is None else boot == status.boot


def promoted_by_hand(s: Situation) -> list[str]:
    """The servers that are writable while the stored primary is not."""
    if not s.settings.manages_replication or s.state.operation or (s.primary and not s.primary.read_only):
        return []
    return [
        name
        for name in s.others
        if (status := s.status(name)) and not (status.read_only or is_zombie(s, name) or s.is_left_alone(name))
    ]


def doubt_about(s: Situation, root: str) -> str | None:
    """Why the one writable server is not taken. With no store to say so, it may be a primary that was replaced."""
    journal, status = membership.newest_journal_epoch(s), s.status(root)
    if status is None or not s.settings.managed:
        return None
    if s.errant(root) and journal <= s.state.epoch:
        return "has errant transactions"
    if status.journal_epoch < journal:
        return f"lacks epoch {journal} of the journal, so it has been replaced"
    unseen = [name for name in s.settings.servers if not s.status(name)]
    is_followed = any(s.source_of(other) == root for name in s.settings.servers if (other := s.status(name)))
    if journal and unseen and not is_followed:
        return f"no replica follows it, and {' or '.join(unseen)} may have replaced it"
    return None


def adoption_advice(s: Situation, by_hand: list[str]) -> str:
    return (
        f"{' and '.join(by_hand)} is writable and the primary, {s.state.primary}, is not, so someone may have "
        f"promoted it. If so, run `tillerman adopt {s.name} {by_hand[0]}`; if not, make it read-only"
    )


def _take_the_writable_one(s: Situation) -> Situation:
    """At first sight, or whenever another tool leads."""
    journal = membership.newest_journal_epoch(s)
    # A journal that is ahead shows that the store is an old copy.
    if s.state.primary not in s.settings.servers or journal > s.state.epoch:
        s = s.with_state(s.state.without_primary())
    if s.settings.managed and s.state.primary is not None:
        return s
    roots = writable_roots(s)
    if len(roots) != 1 or roots[0] == s.state.primary or doubt_about(s, roots[0]):
        return s
    state = s.state.with_primary(roots[0], max(s.state.epoch, journal) + 1, Tenure())
    return s.with_state(replace(state, journal_epoch=0, operation=None)).storing(
        state.protection.left_alone(), replace(state.errant, quarantined=[]), replace(state.channels, interrupted={})
    )


def _note_opening(s: Situation) -> Situation:
    unfenced = {
        name: boot
        for name, boot in s.state.members.unfenced.items()
        # MySQL shows read_only as on while a SET of it still waits for commits.
        if name in s.others
        and not ((status := s.settled(name)) and status.read_only and not status.semi_sync.source_on)
    }
    s, tenure = s.storing(replace(s.state.members, unfenced=unfenced)), s.state.tenure
    is_back_online = (status := s.settled(s.state.primary)) is not None and not status.offline
    is_meant = s.may_repair and not (promoted_by_hand(s) or history.bars_writes(s))
    is_being_opened = s.primary is not None and not s.primary_is_open and is_meant
    closed_since = (tenure.closed_since or s.snapshot.wall) if is_being_opened else None
    return s.storing(replace(tenure, closed_since=closed_since, fence_begun=tenure.fence_begun and not is_back_online))
