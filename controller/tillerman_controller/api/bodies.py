"""The bodies of the REST API's requests."""

from typing import Annotated, Self

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, model_validator

from tillerman_controller.model.operation import Request
from tillerman_core.gtid import GtidSet
from tillerman_core.route import DEFAULT_GROUP
from tillerman_core.settings.controller import LimitSettings, Priority
from tillerman_core.settings.values import Duration, Host, Name, Port


def _printable(text: str) -> str:
    if not text.isprintable():
        raise ValueError("must be one line of printable text")
    return text


GtidText = Annotated[str, Field(examples=["0-3-1"]), AfterValidator(lambda text: str(GtidSet.parse_pasted(text)))]
Line = Annotated[str, Field(max_length=200, description="One line of printable text"), AfterValidator(_printable)]


class Body(BaseModel):
    # A misspelt `dry_run` must not start a real switchover.
    model_config = ConfigDict(extra="forbid", strict=True)

    dry_run: bool = Field(False, description="Run the checks and answer with the plan, but change nothing")


class PromotionBody(Body):
    to: Annotated[str, Field(max_length=63)] | None = Field(None, description="By default the best replica")
    accept_errant: GtidText | None = Field(None, description="Promote `to` in spite of exactly this errant set")
    accept_data_loss: bool = Field(False, description="Go on although acknowledged writes may be lost")
    strand_feeds: bool = Field(False, description="Go on although an outside channel stays on the old primary")
    expected_epoch: Annotated[int, Field(ge=0, le=2**53)] | None = Field(
        None, description="The `epoch` of the plan that was shown. At any other, it is refused with `plan_outdated`"
    )
    reason: Line = ""

    def request(self, by: str) -> Request:
        return Request(by=by, **self.model_dump(exclude={"dry_run"}))


class SwitchoverBody(PromotionBody):
    cut_clients: bool = Field(False, description="Disconnect the clients that outlast drain_timeout")


class AdoptionBody(PromotionBody):
    to: Annotated[str, Field(max_length=63)]


class ErrantRepairBody(Body):
    gtids: GtidText | None = None


class ErrantAckBody(Body):
    gtids: GtidText


class RewindBody(Body):
    accept_data_loss: bool = False


class RebuildBody(RewindBody):
    donor: Annotated[str, Field(max_length=63, description="The server to copy")] | None = None


class PauseBody(Body):
    duration: Annotated[Duration, Field(gt=0)]
    reason: Line = ""


class SilenceBody(PauseBody):
    pages: bool = Field(False, description="Hold pages back too")


class MaintenanceBody(PauseBody):
    reason: Annotated[Line, Field(min_length=1)]
    accept_data_loss: bool = False


class NewServerBody(Body):
    name: Name
    host: Host
    port: Port = 3306
    replication_host: Host | None = None
    replication_user: Line | None = None
    site: Name | None = None
    priority: Priority = 100
    spare: bool = False
    rebuild: bool = False


class LimitsBody(Body, LimitSettings):
    group: Name = DEFAULT_GROUP

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.limits() == LimitSettings():
            raise ValueError(f"needs one of {', '.join(LimitSettings.model_fields)}")
        return self

    def limits(self) -> LimitSettings:
        return LimitSettings(**self.model_dump(exclude={"group", "dry_run"}))


class MoveBody(Body):
    to: Name | None = None
    address: Host | None = None


class DrainBody(Body):
    reason: Line = ""


class AlertTestBody(Body):
    target: Annotated[str, Field(max_length=63)] | None = Field(None, description="By default every target")
