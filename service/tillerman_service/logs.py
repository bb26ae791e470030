"""One line per record on standard error, for journald or a file."""

import logging
import sys

import structlog
from structlog.typing import EventDict, WrappedLogger


def _render(_logger: WrappedLogger, _method: str, record: EventDict) -> str:
    time, level, message = record.pop("timestamp"), record.pop("level"), record.pop("event")
    traceback = record.pop("exception", None)
    line = " ".join([time, level, str(message), *(f"{key}={value}" for key, value in record.items())])
    # Text from a server must not be able to start a line of its own.
    line = "".join(char if char.isprintable() else " " for char in line)
    return f"{line}\n{traceback}" if traceback else line


def configure_logging() -> None:
    structlog.configure(
        processors=[
            structlog.processors.add_log_level,
            structlog.processors.TimeStamper(fmt="iso", utc=True),
            structlog.processors.format_exc_info,
            _render,
        ],
        wrapper_class=structlog.make_filtering_bound_logger(logging.INFO),
        logger_factory=structlog.WriteLoggerFactory(sys.stderr),
    )
    logging.basicConfig(level=logging.ERROR, format="%(name)s: %(message)s")
