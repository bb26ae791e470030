"""What `init` found in a cluster, and what has been changed since. `release` works from it, and it holds no secret."""

from collections.abc import Sequence
from datetime import datetime
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ValidationError

from tillerman_core.errors import TillermanError, UsageError
from tillerman_deploy.boot import boots_read_only
from tillerman_mysql.inspection import Channel, Inspection, Variable
from tillerman_service.files import Versioned, format_of, replace_durably

FORMAT_VERSION = 1


class FoundServer(BaseModel):
    variables: dict[str, Variable]
    channel: Channel | None
    plugins: list[str]
    boots_read_only: bool | None

    @classmethod
    def of(cls, server: Inspection) -> "FoundServer":
        return cls(
            variables=server.variables,
            channel=server.channel,
            plugins=sorted(plugin for plugin in server.plugins if "semi_sync" in plugin or plugin == "clone"),
            boots_read_only=boots_read_only(server, None),
        )


class Record(Versioned):
    adopted_at: datetime
    primary: str
    durability: Literal["lossless", "async"]
    servers: dict[str, FoundServer]
    replication_user: str
    # What accounts.sql and `lossless` create.
    account_host: str
    users: list[str]
    agent_user: str
    heartbeat_user: str
    # Each a kind of object, such as VIEW, and its name.
    objects: list[tuple[str, str]]
    # The proxy's own account, and the view that it was allowed to read.
    monitor_grant: tuple[str, str] | None = None
    # By server: the variables that `doctor --fix` has set.
    fixed: dict[str, list[str]] = {}
    # The median seconds of a commit before `lossless`.
    async_commit: float | None = None

    def a_replica(self) -> FoundServer:
        return next(server for name, server in self.servers.items() if name != self.primary and server.channel)

    def note_fix(self, name: str, variables: Sequence[str], server: Inspection | None) -> None:
        """An earlier `init` read fewer variables. For one that it left out, today's value counts as found."""
        self.fixed[name] = sorted({*self.fixed.get(name, ()), *variables})
        # A server that was added later is taken to have been like a replica.
        found = self.servers.get(name) or self.a_replica().model_copy(deep=True)
        if server and (unread := (set(variables) & server.variables.keys()) - found.variables.keys()):
            found.variables |= {key: server.variables[key] for key in sorted(unread)}
            self.servers[name] = found


def shared_password_of(cluster: str) -> str:
    """The controller's credential with the password that the replicas had."""
    return f"{cluster}.shared-replication"


def own_password_of(cluster: str) -> str:
    return f"{cluster}.replication"


def path_of(config: Path, cluster: str) -> Path:
    return config.with_name(f"{cluster}.adoption.json")


def load(path: Path) -> Record | None:
    try:
        format_of(text := path.read_bytes(), path, FORMAT_VERSION)
        return Record.model_validate_json(text)
    except FileNotFoundError:
        return None
    except ValidationError:
        raise UsageError(f"{path} is damaged; put back the copy that `tillerman init` wrote") from None


def save(path: Path, record: Record) -> None:
    try:
        replace_durably(path, record.model_dump_json(indent=1))
    except OSError as error:
        raise TillermanError(f"cannot write {path}: {error.strerror}; run this as its owner") from None
