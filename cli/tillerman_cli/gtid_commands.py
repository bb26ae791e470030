"""`tillerman gtid`."""

import typer

from tillerman_cli import talk
from tillerman_cli.output import Document, with_json

gtid = typer.Typer(help="Arithmetic on GTID sets, MySQL's or MariaDB's.", no_args_is_help=True)


@gtid.command()
@with_json
def subtract(a: str, b: str) -> Document:
    """Print the transactions of A that B lacks. Either may be -, for standard input."""
    print(left := talk.read_gtids(a) - talk.read_gtids(b))
    return {"gtids": str(left)}
