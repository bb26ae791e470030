"""The changes that repair can ask for. Each is safe to repeat."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Change:
    server: str


@dataclass(frozen=True)
class Attach(Change):
    source: str
    acknowledge: bool
    start_applier: bool


@dataclass(frozen=True)
class RestartReceiver(Change):
    acknowledge: bool


@dataclass(frozen=True)
class StopAcknowledging(Change):
    pass


@dataclass(frozen=True)
class Lead(Change):
    acks: int


@dataclass(frozen=True)
class Degrade(Change):
    pass


@dataclass(frozen=True)
class MakeWritable(Change):
    pass


@dataclass(frozen=True)
class MakeReadOnly(Change):
    pass


@dataclass(frozen=True)
class Fence(Change):
    pass


@dataclass(frozen=True)
class ForgetSource(Change):
    pass


@dataclass(frozen=True)
class CommitRow:
    """A barrier, or the journal row, which serves as one too."""

    server: str
    epoch: int
    round: int
    is_journal: bool


AnyChange = (
    Attach | RestartReceiver | StopAcknowledging | Lead | Degrade | MakeWritable | MakeReadOnly | Fence | ForgetSource
)
