"""From asynchronous replication on a shared account to lossless durability. The controller makes the change itself."""

import asyncio
import difflib
import os
import statistics
import time
from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace
from pathlib import Path

import tomlkit

from tillerman_core.errors import Refused, TillermanError
from tillerman_core.settings.controller import ClusterSettings
from tillerman_core.settings.load import credentials_of, read_text
from tillerman_deploy import record
from tillerman_deploy.admin import Administrator
from tillerman_deploy.doctor.encryption import SERVER_TLS
from tillerman_deploy.doctor.servers import diagnose
from tillerman_deploy.estate import Estate
from tillerman_deploy.init.output import new_password
from tillerman_deploy.record import own_password_of
from tillerman_deploy.steps import HIDDEN, Step
from tillerman_mysql import accounts, journal
from tillerman_mysql.accounts import Account

_COMMITS, _COMMIT_TIMEOUT = 200, 5.0
_ACCOUNTS_ARRIVE_WITHIN = 60.0
_LOOK_EVERY = 0.5
_DROPPED_KEYS = ("replication_user", "allow_data_loss")


def check(e: Estate, skipped: Collection[str]) -> None:
    if e.is_galera:
        raise Refused("not_for_galera", f"{e.name} is Galera, which needs no semi-sync")
    if not e.settings.managed:
        message = f'the controller makes this change, so first set mode = "manual"; it is {e.settings.mode}'
        raise Refused("mode_forbids", message)
    as_lossless = replace(e, settings=e.settings.model_copy(update={"durability": "lossless"}))
    # No write is lost for want of TLS.
    errors = [
        finding
        for finding in diagnose(as_lossless)
        if finding.severity == "error" and finding.check not in (*skipped, SERVER_TLS)
    ]
    if errors or e.primary is None:
        found = ", ".join(sorted({f"{finding.check} on {finding.where}" for finding in errors})) or "no primary"
        raise Refused("doctor_has_errors", f"the promise would not hold: {found}. `tillerman doctor` has each fix")


def own_users(e: Estate) -> dict[str, str]:
    return {name: f"tillerman_repl_{server.status.server_id}" for name, server in e.servers.items()}


def is_in_the_file(settings: ClusterSettings) -> bool:
    return settings.durability == "lossless" and not settings.shares_a_replication_account


def is_in_force(e: Estate, users: dict[str, str]) -> bool:
    if e.primary is None:
        return False
    semi_sync = e.servers[e.primary].status.semi_sync
    sources = {name: server.status.source for name, server in e.replicas.items()}
    moved = all(
        source is None or source.receiver == "stopped" or source.user == users.get(name)
        for name, source in sources.items()
    )
    return moved and semi_sync.source_lossless and semi_sync.clients >= e.settings.acks


def proposed_settings(text: str, cluster: str, users: dict[str, str]) -> str:
    document = tomlkit.parse(text)
    table = document["clusters"][cluster]
    assert isinstance(table, dict)
    password = tomlkit.inline_table()
    password["credential"] = own_password_of(cluster)
    table["durability"], table["replication_password"] = "lossless", password
    for key in _DROPPED_KEYS:
        table.pop(key, None)
    for name, user in users.items():
        table["servers"][name].pop("replication_password", None)
        table["servers"][name]["replication_user"] = user
    return tomlkit.dumps(document)


def describe_edit(old: str, new: str) -> list[str]:
    """The new lines, and the keys that go. An old line is never shown, since it may hold a password."""
    changed = list(difflib.unified_diff(old.splitlines(), new.splitlines(), n=0, lineterm=""))[2:]
    added = [line[1:] for line in changed if line.startswith("+")]
    old_keys = [line[1:].partition("=")[0].strip() for line in changed if line.startswith("-")]
    gone = [key for key in _DROPPED_KEYS if key in old_keys]
    return added + [f"# the former {key} goes" for key in gone]


@dataclass
class Change:
    config: Path
    admin: Administrator
    estate: Estate
    _before: float | None = field(default=None, init=False)

    @property
    def proposal(self) -> Path:
        return self.config.with_name(f"{self.config.name}.lossless")

    def new_text(self) -> str:
        return proposed_settings(read_text(self.config), self.estate.name, own_users(self.estate))

    def step(self, password: str = HIDDEN) -> Step:
        e = self.estate
        # From wherever the replicas may log in now.
        in_use = {e.settings.replication_account(name) for name in e.servers}
        hosts = sorted(
            {account.host for account in e.servers[e.primary or ""].accounts if account.user in in_use and account.host}
        )

        def lines(secret: str) -> tuple[str, ...]:
            own = (Account(user, host) for user in own_users(e).values() for host in hosts)
            return tuple(line for account in own for line in accounts.create(account, secret, accounts.of_replica()))

        return Step("sql", e.primary or "", lines(HIDDEN), lines(password))

    async def prepare(self) -> None:
        """Nothing that replicates changes yet."""
        e, users = self.estate, set(own_users(self.estate).values())
        if not e.servers[e.primary or ""].status.semi_sync.source_on:
            self._before = await self.commit_time(e)
        if e.record:
            e.record.users, e.record.async_commit = sorted({*e.record.users, *users}), self._before
            record.save(record.path_of(self.config, e.name), e.record)
        await self.admin.run(e.settings, [self.step(self._password())])
        await self.wait(
            "the new accounts have not reached every replica; run this again once they have caught up",
            lambda now: all(users <= {account.user for account in server.accounts} for server in now.servers.values()),
            _ACCOUNTS_ARRIVE_WITHIN,
        )
        self.proposal.touch(0o600)
        self.proposal.write_text(self.new_text())
        stat = self.config.stat()
        os.chown(self.proposal, stat.st_uid, stat.st_gid)
        self.proposal.chmod(stat.st_mode)

    def _password(self) -> str:
        path = credentials_of(self.config) / own_password_of(self.estate.name)
        if not path.exists():
            path.parent.mkdir(0o700, exist_ok=True)
            path.touch(0o600)
            path.write_text(f"{new_password()}\n")
        return read_text(path).rstrip("\r\n")

    async def wait(self, otherwise: str, holds: Callable[[Estate], bool], seconds: float) -> Estate:
        deadline = time.monotonic() + seconds
        while not holds(now := await self.admin.survey(self.estate.name, self.estate.settings)):
            if time.monotonic() > deadline:
                raise TillermanError(otherwise)
            await asyncio.sleep(_LOOK_EVERY)
        return now

    async def commit_time(self, e: Estate) -> float:
        """The median of one client's commits on the primary, beside whatever load it has."""
        times = []
        async with self.admin.session(e.settings.servers[e.primary or ""].address) as session:
            for turn in range(_COMMITS):
                began = time.perf_counter()
                await journal.write_barrier(session.connection, turn, _COMMIT_TIMEOUT)
                times.append(time.perf_counter() - began)
        return statistics.median(times)

    def describe_cost(self, after: float) -> str:
        before = self._before or (self.estate.record.async_commit if self.estate.record else None)
        now = f"A commit takes {after * 1000:.2f} ms (the median of {_COMMITS})"
        return f"{now}; it took {before * 1000:.2f} ms, so {(after - before) * 1000:+.2f} ms." if before else f"{now}."
