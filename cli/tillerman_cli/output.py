"""`--json`: standard output then has one document, and what is said to a person goes to standard error."""

import contextlib
import functools
import inspect
import json
import sys
from collections.abc import Callable, Iterator
from typing import Annotated, Any, ParamSpec

import typer

from tillerman_core.errors import Refused, TillermanError, UsageError

Document = dict[str, Any]
AsJson = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]
Arguments = ParamSpec("Arguments")


class Failed(TillermanError):
    """It has a result all the same."""

    def __init__(self, message: str, result: Document) -> None:
        super().__init__(message)
        self.result = result


def with_json(command: Callable[Arguments, Document]) -> Callable[..., None]:
    """Gives a command the option, which prints what the command returns."""

    @functools.wraps(command)
    def run(*, as_json: bool = False, **options: Any) -> None:
        call: Callable[..., Document] = command
        with reporting_errors(as_json), contextlib.redirect_stdout(sys.stderr if as_json else sys.stdout):
            result = call(**options)
        if as_json:
            print_json(result)

    signature = inspect.signature(command)
    option = inspect.Parameter("as_json", inspect.Parameter.KEYWORD_ONLY, default=False, annotation=AsJson)
    run.__signature__ = signature.replace(parameters=[*signature.parameters.values(), option])  # type: ignore[attr-defined]
    run.__annotations__ = command.__annotations__ | {"as_json": AsJson}
    return run


@contextlib.contextmanager
def reporting_errors(as_json: bool) -> Iterator[None]:
    try:
        yield
    except (TillermanError, OSError) as error:
        if as_json:
            print_json(_describe(error))
        raise
    except typer.Abort:
        if as_json:
            print_json({"code": "declined", "detail": "the answer was no"})
        raise


def print_json(document: Document) -> None:
    print(json.dumps(document, indent=2))


def message_of(error: Exception) -> str:
    if isinstance(error, OSError) and error.filename:
        return f"cannot use {error.filename}: {error.strerror}"
    return str(error)


def _describe(error: Exception) -> Document:
    if isinstance(error, Failed):
        return error.result
    if isinstance(error, Refused):
        return {"code": error.code, "detail": str(error), **error.facts}
    return {"code": "usage" if isinstance(error, UsageError) else "failed", "detail": message_of(error)}


def printable(text: str) -> str:
    """What a server or a person wrote must not steer the terminal."""
    return "".join(char if char.isprintable() or char == "\n" else " " for char in text)


def say(*lines: str) -> None:
    print(*map(printable, lines), sep="\n", flush=True)
