"""The demo on a terminal: a live view while it runs, and the account at its end."""

import time

from rich.console import Group, RenderableType
from rich.live import Live
from rich.text import Text

from tillerman_cli import tables
from tillerman_core.errors import TillermanError
from tillerman_lab import access, demo
from tillerman_lab.client import CheckingClient
from tillerman_lab.ledger import Account
from tillerman_lab.model import Lab


def show(lab: Lab) -> None:
    console = tables.console()
    with CheckingClient(lab) as client:
        if console.is_terminal:
            with Live(console=console, refresh_per_second=4, get_renderable=lambda: _view(lab, client)):
                scenes = demo.play(lab, client, console.print)
        else:
            scenes = demo.play(lab, client, console.print)
            console.print(_view(lab, client))
        account = client.account()
    outages = tables.table("fault", "longest gap in writes", "in reads", "failed writes")
    for scene in scenes:
        gaps = (f"{gap * 1000:.0f} ms" for gap in (scene.write_outage, scene.read_outage))
        outages.add_row(scene.title, *gaps, str(scene.failed_writes))
    console.print("", outages, "")
    conclude(account)


def conclude(account: Account) -> None:
    print(f"Writes: {account.acknowledged} acknowledged, {len(account.lost)} lost, {len(account.doubled)} doubled.")
    if not account.balances:
        raise TillermanError(
            f"the rows do not add up: lost {account.lost[:10]}, doubled {account.doubled[:10]}, "
            f"never sent {account.invented[:10]}"
        )


def _view(lab: Lab, client: CheckingClient) -> RenderableType:
    try:
        cluster: RenderableType = tables.cluster_view(access.status(lab))
    except TillermanError as error:
        cluster = Text(str(error), "red")
    since = time.monotonic() - 1
    rate = sum(at > since for at in client.acknowledged_at[-5000:])
    line = Text.assemble(
        (f"client  {rate} commits/s", "green" if rate else "red"),
        f", {len(client.acknowledged)} acknowledged, {client.failed_writes} failed; {len(client.read_at)} reads",
    )
    return Group("", cluster, line)
