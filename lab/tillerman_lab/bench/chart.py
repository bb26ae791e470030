"""The benchmark's medians as an SVG chart: a column for each set of results, on a logarithmic scale."""

import math
from collections.abc import Iterator, Sequence
from html import escape

from tillerman_lab.bench.contender import SCENARIOS
from tillerman_lab.bench.results import Results, Row, shown

_LINE, _LABELS, _DECADE, _COLUMN = 17, 165, 62, 490
_SHORTEST_MS = 10
_AXIS = ("10 ms", "100 ms", "1 s", "10 s", "100 s")
_COLOURS = {"tillerman": "#0b62b8", "floor": "#8a8f98"}
_OF_A_PEER = "#d9822b"


def draw(columns: Sequence[Results]) -> str:
    listed = [list(_lines(results)) for results in columns]
    height = (max(map(len, listed)) + 3) * _LINE
    shapes = []
    for number, (results, lines) in enumerate(zip(columns, listed, strict=True)):
        title = f"{results.database}, trying for {results.rate} commits a second"
        shapes += [f'<g transform="translate({number * _COLUMN + 8})">', *_column(title, lines), "</g>"]
    size = f'width="{len(columns) * _COLUMN}" height="{height}"'
    start = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="11">'
    return "\n".join([start, f'<rect {size} fill="white"/>', *shapes, "</svg>"])


def _lines(results: Results) -> Iterator[str | Row]:
    for scenario in SCENARIOS:
        if rows := [row for row in results.rows if row.scenario == scenario and not row.absent]:
            yield scenario
            yield from rows


def _column(title: str, lines: list[str | Row]) -> Iterator[str]:
    yield _text(0, 1, title, 'font-weight="bold" font-size="13"')
    for decade, label in enumerate(_AXIS):
        x = _LABELS + decade * _DECADE
        yield f'<path d="M{x} {2 * _LINE + 4}v{len(lines) * _LINE}" stroke="#ddd"/>'
        yield _text(x, 2, label, 'text-anchor="middle" fill="#555"')
    for place, line in enumerate(lines, start=3):
        if isinstance(line, str):
            yield _text(0, place, line, 'font-weight="bold"')
            continue
        decades = len(_AXIS) - 1 if line.median_ms is None else math.log10(max(line.median_ms, 1) / _SHORTEST_MS)
        width = round(max(1, _DECADE * decades))
        colour = _COLOURS.get(line.contender.split("-")[0], _OF_A_PEER)
        yield _text(10, place, line.contender)
        yield f'<rect x="{_LABELS}" y="{place * _LINE - 10}" width="{width}" height="12" fill="{colour}"/>'
        yield _text(_LABELS + width + 4, place, shown(line.median_ms))


def _text(x: int, place: int, words: str, style: str = "") -> str:
    return f'<text x="{x}" y="{place * _LINE}" {style}>{escape(words)}</text>'
