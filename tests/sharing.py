"""Hands a lab from one test to the next, if the first has passed and the lab is as good as new."""

from contextlib import ExitStack, contextmanager

from tests.support import EARLIER_EVENTS
from tillerman_core.errors import TillermanError
from tillerman_lab import access, faults, lifecycle
from tillerman_lab.network import holders
from tillerman_lab.processes import wait_for

# A new lab is usually there sooner.
PATIENCE = 8
SETTINGS = ("*/*.toml", "*/*.cnf", "*/*.conf", "*/*.cfg")
# These move with every write.
POSITIONS = (
    "gtid_executed",
    "gtid_owned",
    "gtid_binlog_pos",
    "gtid_binlog_state",
    "gtid_current_pos",
    "gtid_slave_pos",
)
CONTENTS = (
    "SELECT user, host FROM mysql.user ORDER BY 1, 2",
    "SELECT table_schema, table_name, column_name FROM information_schema.COLUMNS"
    " WHERE table_schema IN ('app', 'meta') ORDER BY 1, 2, 3",
)


def portrait(lab):
    """What a test may have changed, and the next one relies on."""
    cluster = access.status(lab)
    found = {key: cluster[key] for key in ("primary", "epoch", "mode", "protected", "pause", "operation", "problems")}
    found["holders"] = len(holders(lab))
    found |= {str(path): path.read_text() for pattern in SETTINGS for path in lab.folder.glob(pattern)}
    for server in cluster["servers"]:
        name = server["name"]
        found[name] = [server[key] for key in ("role", "source", "acker", "errant", "evicted", "maintenance")]
        with access.as_admin(lab, name) as admin:
            found[f"the tables and accounts of {name}"] = [access.execute(admin, query) for query in CONTENTS]
            variables = [tuple(row.values()) for row in access.execute(admin, "SHOW GLOBAL VARIABLES")]
        found |= {f"{key} of {name}": value for key, value in variables if key not in POSITIONS}
    return found


def mend(lab, as_new):
    """Mend the links, start what has stopped and empty the ledger. An error says what still differs from a new lab."""

    def is_as_new():
        lifecycle.is_ready(lab)
        now = portrait(lab)
        if changed := sorted(key for key in now.keys() | as_new.keys() if now.get(key) != as_new.get(key)):
            raise TillermanError(f"these have changed: {', '.join(changed)}")
        return not any(access.sql(lab, name, "SELECT 1 FROM app.ledger LIMIT 1") for name in lab.names("database"))

    faults.heal(lab)
    lifecycle.start_all(lab)
    access.sql(lab, as_new["primary"], "SET SESSION lock_wait_timeout = 1", "TRUNCATE app.ledger")
    wait_for("the lab to be as new", is_as_new, PATIENCE, pause=0.1)
    EARLIER_EVENTS[lab.folder] = access.get(lab, "/v1/events?limit=1")["events"][0]["id"]


class Shelf:
    """Keeps one lab between two tests."""

    def __init__(self):
        self._kept = None
        self._removal = ExitStack()

    def close(self):
        self._kept = None
        self._removal.close()

    def _take(self, kind):
        """The kept lab and its first portrait, if it is of this kind and can be made whole."""
        kept, self._kept = self._kept, None
        if kept is None or kept[0] != kind:
            return None
        _, lab, as_new = kept
        try:
            mend(lab, as_new)
        except TillermanError as error:
            print(f"The last test's lab is not used again: {error}")
            return None
        print(f"This test got the lab of an earlier one, in {lab.folder}.")
        return lab, as_new

    @contextmanager
    def lend(self, kind, fresh, has_failed):
        """`fresh` is a context that starts a lab, and is entered only if the kept one will not do."""
        with self._removal.pop_all() as removal:
            if taken := self._take(kind):
                lab, as_new = taken
            else:
                removal.close()
                lab = removal.enter_context(fresh)
                as_new = portrait(lab)
            yield lab
            if not has_failed():
                self.close()
                self._kept, self._removal = (kind, lab, as_new), removal.pop_all()
