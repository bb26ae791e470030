"""The bodies of the REST API's requests."""

from typing import Annotated

from pydantic import AfterValidator, BaseModel, ConfigDict, Field

from tillerman_core.gtid import GtidSet
from tillerman_core.settings.controller import Priority
from tillerman_core.settings.values import Duration, Host, Name, Port


def _printable(text: str) -> str:
    if not text.isprintable():
        raise ValueError("must be one line of printable text")
    return text


GtidText = Annotated[str, AfterValidator(lambda text: str(GtidSet.parse(text)))]
Line = Annotated[str, Field(max_length=200), AfterValidator(_printable)]


class Body(BaseModel):
    # A misspelt `dry_run` must not start a real switchover.
    model_config = ConfigDict(extra="forbid", strict=True)


class PromotionBody(Body):
    to: Annotated[str, Field(max_length=63)] | None = None
    dry_run: bool = False
    accept_errant: GtidText | None = None
    accept_data_loss: bool = False


class AdoptionBody(PromotionBody):
    to: Annotated[str, Field(max_length=63)]


class ErrantRepairBody(Body):
    gtids: GtidText | None = None
    dry_run: bool = False


class ErrantAckBody(Body):
    gtids: GtidText


class RebuildBody(Body):
    dry_run: bool = False
    accept_data_loss: bool = False


class PauseBody(Body):
    duration: Annotated[Duration, Field(gt=0)]
    reason: Line = ""


class MaintenanceBody(PauseBody):
    reason: Annotated[Line, Field(min_length=1)]
    accept_data_loss: bool = False


class NewServerBody(Body):
    name: Name
    host: Host
    port: Port = 3306
    replication_host: Host | None = None
    replication_user: Line | None = None
    priority: Priority = 100
    spare: bool = False
    rebuild: bool = False
    dry_run: bool = False
