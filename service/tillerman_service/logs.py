"""One line per record on standard error: for a terminal or a file, for journald, or as JSON."""

import json
import logging
import os
import re
import sys
from collections.abc import Mapping
from typing import Literal

import structlog
from structlog.typing import EventDict, Processor, WrappedLogger

from tillerman_core.settings.tls import HttpSection, describe_plain_http

LogFormat = Literal["text", "json"]
_PRIORITIES = {"critical": 2, "error": 3, "warning": 4, "info": 6}


def _lines(record: EventDict) -> list[str]:
    message, traceback = record.pop("event"), record.pop("exception", "")
    line = " ".join([str(message), *(f"{key}={_quoted(str(value))}" for key, value in record.items())])
    # Text from a server must not be able to start a line of its own.
    return ["".join(char if char.isprintable() else " " for char in line), *traceback.splitlines()]


def _quoted(value: str) -> str:
    return json.dumps(value, ensure_ascii=False) if re.search(r'^$|[\s"=]', value) else value


def _as_text(_logger: WrappedLogger, _method: str, record: EventDict) -> str:
    return f"{record.pop('timestamp')} {record.pop('level')} " + "\n".join(_lines(record))


def _for_journald(_logger: WrappedLogger, _method: str, record: EventDict) -> str:
    """Format a record for journald, which adds the time itself, and reads the prefix as the syslog priority."""
    del record["timestamp"]
    priority = _PRIORITIES[record.pop("level")]
    return "\n".join(f"<{priority}>{line}" for line in _lines(record))


def _goes_to_journald() -> bool:
    stream = os.fstat(sys.stderr.fileno())
    return os.environ.get("JOURNAL_STREAM") == f"{stream.st_dev}:{stream.st_ino}"


def configure_logging(log_format: LogFormat = "text") -> None:
    render: Processor = _for_journald if _goes_to_journald() else _as_text
    render = structlog.processors.JSONRenderer() if log_format == "json" else render
    shared: list[Processor] = [
        structlog.processors.add_log_level,
        structlog.processors.TimeStamper(fmt="iso", utc=True),
        structlog.processors.format_exc_info,
    ]
    structlog.configure(
        processors=[*shared, render],
        wrapper_class=structlog.make_filtering_bound_logger(logging.INFO),
        logger_factory=structlog.WriteLoggerFactory(sys.stderr),
    )
    of_libraries = logging.StreamHandler()
    of_libraries.setFormatter(structlog.stdlib.ProcessorFormatter(processor=render, foreign_pre_chain=shared))
    logging.basicConfig(level=logging.ERROR, handlers=[of_libraries])


def warn_of_plain_links(links: Mapping[str, HttpSection]) -> None:
    for table in (table for table, link in links.items() if link.is_plain):
        structlog.get_logger().warning("; ".join(describe_plain_http(table)))
