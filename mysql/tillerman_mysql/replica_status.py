"""Reads those columns of SHOW REPLICA STATUS that mean the same on MySQL and MariaDB."""

import re

from tillerman_core.observation import Receiver
from tillerman_mysql.connection import Row

WRONG_PASSWORD = 1045
# A receiver's errors that come from the network, or 0 for none.
NOT_FROM_THE_SOURCE = {0, 1158, 1159, 1160, 1161, 2002, 2003, 2005, 2006, 2013}
# An applier's errors for a full disk or table, a lack of memory, a lock wait, a deadlock, and a killed coordinator.
APPLIER_ERRORS_THAT_PASS = {1021, 1037, 1038, 1041, 1114, 1205, 1213, 1756}
# A source has one number for whatever keeps it from sending. These causes say nothing about the replica's data.
_SENDING_ERRORS_THAT_PASS = (
    "with the same server_",
    "max_allowed_packet",
    "truncated in the middle of event",
    "i/o error reading",
    "memory allocation failed",
    "could not open log file",
)
FILTERS = (
    "Replicate_Do_DB",
    "Replicate_Ignore_DB",
    "Replicate_Do_Table",
    "Replicate_Ignore_Table",
    "Replicate_Wild_Do_Table",
    "Replicate_Wild_Ignore_Table",
    "Replicate_Ignore_Server_Ids",
    "Replicate_Rewrite_DB",
    "Replicate_Do_Domain_Ids",
    "Replicate_Ignore_Domain_Ids",
)


def read_receiver(running: str) -> Receiver:
    return "running" if running == "Yes" else "stopped" if running == "No" else "connecting"


def is_filtered(row: Row) -> bool:
    return any(row.get(column) for column in FILTERS)


def source_may_yet_send(row: Row) -> bool:
    return any(cause in row["Last_IO_Error"].lower() for cause in _SENDING_ERRORS_THAT_PASS)


def describe_error(number: int, text: str) -> str:
    """Format a replication error without the statement that it quotes, which may hold a password."""
    cause = re.split(r" on query|\bQuery:| near '", text)[0]
    return f"{cause[:300]} ({number})" if number else ""
