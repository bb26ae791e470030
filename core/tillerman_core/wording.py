"""Puts facts into the texts of `refusals.py` and `conditions.py`."""

from collections.abc import Mapping
from typing import Protocol


class Subject(Protocol):
    """The cluster that a text is about. It gives the text its {cluster} and its {primary}."""

    @property
    def name(self) -> str: ...

    @property
    def primary_name(self) -> str: ...


def fill_in(text: str, subject: Subject | None, facts: Mapping[str, object]) -> str:
    return text.format(**({"cluster": subject.name, "primary": subject.primary_name} if subject else {}), **facts)
