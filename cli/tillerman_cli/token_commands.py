"""`tillerman token`. It needs no running controller."""

from typing import Annotated, Literal

import typer

from tillerman_cli.output import Document, with_json
from tillerman_core.errors import UsageError

token = typer.Typer(help="Tokens for the API.", no_args_is_help=True)


@token.command()
@with_json
def new(
    name: Annotated[str, typer.Argument(metavar="NAME", help="Its holder, as the history names them; or the agent.")],
    role: Annotated[Literal["viewer", "operator", "agent"], typer.Option()],
    cluster: Annotated[list[str] | None, typer.Option(metavar="NAME", help="Limit it to these clusters.")] = None,
) -> Document:
    """Make a token, and the entry for api.tokens that holds only its hash."""
    import json
    import secrets

    from pydantic import ValidationError

    from tillerman_core.settings.controller import TokenSettings, hash_of

    secret = secrets.token_hex(24)
    try:
        entry = TokenSettings(name=name, role=role, hash=hash_of(secret), clusters=cluster).model_dump(
            exclude_none=True
        )
    except ValidationError:
        raise UsageError("a name has at most 63 letters, digits, '_', '.' or '-'") from None
    fields = ", ".join(f"{key} = {json.dumps(value)}" for key, value in entry.items())
    print(f"The token, which is shown only now:\n    {secret}")
    print(f"Add this to api.tokens on each controller, and reload:\n    {{ {fields} }},")
    return {"token": secret, "entry": entry}
