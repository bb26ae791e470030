"""Undoes transactions from a server's own binlogs. `tillerman_core.rewind.Rewindable` lists the steps.

Begin reading at `plan.py`, `undo.py`, `gtid_state.py` and `compare.py`, which are one step each.

No column value is decoded here. A row image is only cut into its columns' bytes, and handed back to the server in a
BINLOG statement. The server applies that as a replica would: with no trigger, and no ON UPDATE default.
"""
