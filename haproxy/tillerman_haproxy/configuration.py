"""Reads a backend's connection options from HAProxy's configuration files. The runtime API does not show them."""

import re
import shlex
from collections.abc import Iterator
from pathlib import Path

from tillerman_core.errors import ProxyError

_SWITCH = re.compile(r"(no-)?(ssl|send-proxy(-v2(-ssl(-cn)?)?)?)")
_WITH_A_VALUE = re.compile(
    r"verify|verifyhost|ca-file|crl-file|crt|sni|ciphers|ciphersuites|ssl-m(in|ax)-ver|proxy-v2-options"
)
# What the runtime API takes as it stands: no space, no variable, and nothing that would end the command.
_PLAIN = re.compile(r"[\w./:,@()+=!-]+")
_SECTIONS = ("global", "defaults", "frontend", "backend", "listen", "peers", "ring", "resolvers")


def read(files: str) -> str:
    """Return the text of the configuration files. `files` is the value of HAPROXY_CFGFILES."""
    paths = [Path(name) for name in files.split(";")]
    if not all(path.is_absolute() for path in paths):
        raise ProxyError("HAProxy was started with a relative path to its settings")
    try:
        return "\n".join(path.read_text(errors="replace") for path in paths)
    except OSError as error:
        raise ProxyError(f"the agent cannot read {error.filename}: {error.strerror}") from None


def connection_options(text: str, backend: str) -> list[str]:
    """The options for TLS and the PROXY protocol that the backend's first server has."""
    named_defaults: dict[str, list[str]] = {}
    last_defaults: list[str] = []
    options: list[str] = []
    is_ours = False
    for keyword, *words in _lines(text):
        if keyword in _SECTIONS and is_ours:
            break
        if keyword in _SECTIONS:
            is_ours = keyword in ("backend", "listen") and words[:1] == [backend]
            usual = [] if keyword == "defaults" else last_defaults
            options = list(named_defaults.get(words[-1], []) if "from" in words else usual)
            if keyword == "defaults":
                last_defaults = named_defaults[words[0] if words else ""] = options
        elif keyword == "default-server":
            options += _relevant(words)
        elif keyword == "server" and is_ours:
            options += _relevant(words[2:])
            break
    if not is_ours:
        raise ProxyError("HAProxy's files do not have that backend")
    if odd := [word for word in options if not _PLAIN.fullmatch(word)]:
        raise ProxyError(f"the other servers' option {odd[0]!r} cannot be given at run time")
    return options


def _lines(text: str) -> Iterator[list[str]]:
    for line in text.splitlines():
        if re.match(rf"\s*({'|'.join(_SECTIONS)}|server|default-server)(\s|$)", line):
            try:
                yield shlex.split(line, comments=True)
            except ValueError:
                raise ProxyError("a line of HAProxy's files is not understood") from None


def _relevant(words: list[str]) -> Iterator[str]:
    remaining = iter(words)
    for word in remaining:
        if _SWITCH.fullmatch(word):
            yield word
        elif _WITH_A_VALUE.fullmatch(word):
            yield from (word, next(remaining, ""))
