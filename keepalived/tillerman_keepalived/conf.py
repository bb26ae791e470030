"""Reads keepalived's settings as a tree, following its includes."""

import glob
import re
import shutil
import subprocess
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from tillerman_core.errors import UsageError
from tillerman_core.settings.load import read_text

ADDRESS_BLOCKS = ("virtual_ipaddress", "virtual_ipaddress_excluded")
_DEEPEST_INCLUDE, _LONGEST_LINE = 10, 4096
_BARE_WORD = r'[^\s{}"#!]+'
_TOKEN = re.compile(rf"""[#!].*|"[^"]*"|[{{}}]|{_BARE_WORD}""")
_DEFINITION, _PARAMETER = re.compile(r"\s*\$(\w+)=(.*)"), re.compile(r"\$(?:(\w+)|\{(\w+)\})")


@dataclass
class Entry:
    """A line, and the block that it opens."""

    words: list[str]
    path: Path
    first_line: int
    last_line: int
    children: list["Entry"] = field(default_factory=list)

    @property
    def name(self) -> str:
        return " ".join(self.words[1:])

    @property
    def place(self) -> str:
        return f"{self.path}:{self.first_line}"

    def all(self, keyword: str) -> list["Entry"]:
        return [child for child in self.children if child.words[0] == keyword]

    def value(self, keyword: str) -> str | None:
        return next((child.name for child in self.all(keyword)), None)

    def lines_in(self, *keywords: str) -> list["Entry"]:
        return [line for keyword in keywords for block in self.all(keyword) for line in block.children]

    def items(self, *keywords: str) -> list[str]:
        """The first word of each line in these blocks."""
        return [line.words[0] for line in self.lines_in(*keywords)]

    def lines(self) -> list[str]:
        """As it would be written."""
        head = " ".join(word if re.fullmatch(_BARE_WORD, word) else f'"{word}"' for word in self.words)
        if self.last_line == self.first_line and not self.children:
            return [head]
        return [f"{head} {{", *(f"    {line}" for child in self.children for line in child.lines()), "}"]

    @property
    def addresses(self) -> list[str]:
        return self.items(*ADDRESS_BLOCKS)


def read(path: Path, follow_includes: bool = True) -> Entry:
    root = Entry(["file"], path, 1, 1)
    open_blocks = [root]
    for source, number, tokens in _lines(path, _DEEPEST_INCLUDE if follow_includes else None, {}):
        entry = None
        for token in tokens:
            if token == "{" and open_blocks[-1].children:
                open_blocks.append(open_blocks[-1].children[-1])
                entry = None
            elif token == "}" and len(open_blocks) > 1:
                open_blocks.pop().last_line, entry = number, None
            elif entry:
                entry.words.append(token.strip('"'))
            else:
                entry = Entry([token.strip('"')], source, number, number)
                open_blocks[-1].children.append(entry)
    return root


def test(path: Path) -> list[str]:
    """Run `keepalived --config-test`, and return its complaints."""
    program = shutil.which("keepalived") or "/usr/sbin/keepalived"
    try:
        done = subprocess.run(
            [program, "--config-test", "-f", path], capture_output=True, text=True, errors="replace", timeout=20
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        return [f"it cannot be run: {error}"]
    return (done.stderr.splitlines() or [f"status {done.returncode}"]) if done.returncode else []


def _lines(path: Path, depth_left: int | None, parameters: dict[str, str]) -> Iterator[tuple[Path, int, list[str]]]:
    if depth_left == 0:
        raise UsageError(f"{path}: the includes go round in a circle; remove one")
    for number, line in enumerate(read_text(path, errors="replace").splitlines(), start=1):
        place = f"{path}:{number}"
        if definition := _DEFINITION.fullmatch(line):
            parameters[definition[1]] = _filled_in(definition[2], parameters, place).strip()
            continue
        tokens = [token for token in _TOKEN.findall(_filled_in(line, parameters, place)) if token[0] not in "#!"]
        if depth_left and len(tokens) > 1 and re.fullmatch("include[rmwba]?", tokens[0]):
            # `Path.glob` takes no absolute pattern.
            for name in sorted(glob.glob(str(path.parent / tokens[1].strip('"')))):  # noqa: PTH207
                yield from _lines(Path(name), depth_left - 1, parameters) if Path(name).is_file() else ()
        else:
            yield path, number, tokens


def _filled_in(line: str, parameters: dict[str, str], place: str) -> str:
    line = _PARAMETER.sub(lambda use: parameters.get(use[1] or use[2], use[0]), line)
    if len(line) > _LONGEST_LINE:
        raise UsageError(f"{place}: the line has more than {_LONGEST_LINE} characters, with its parameters; shorten it")
    return line
