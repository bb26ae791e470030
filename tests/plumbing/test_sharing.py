"""When a lab is handed on."""

from contextlib import closing

from tests import sharing
from tests.support import INSERT, event, events, stop
from tillerman_lab import access, faults, measure, network
from tillerman_lab.model import Options


def test_lab_is_handed_on_mended_unless_it_has_changed_or_its_test_has_failed(as_root, seeds, monkeypatch):
    def lend(has_failed=False):
        return shelf.lend("usual", measure.fresh_lab(Options(), None, print, seeds), lambda: has_failed)

    # So that a busy machine does not decide which lab is lent.
    monkeypatch.setattr(sharing, "PATIENCE", 60)
    with closing(sharing.Shelf()) as shelf:
        with lend() as first:
            access.sql(first, "db1", INSERT)
            faults.cut(first, "proxy1", ["proxy2"])
            event(first, "address_held_twice")
            stop(first, "db3", "heartbeat")
        with lend() as second:
            assert (second.folder, events(second, "address_held_twice")) == (first.folder, [])
            assert (len(network.holders(second)), access.sql(second, "db3", "SELECT * FROM app.ledger")) == (1, [])
            access.sql(second, "db2", "SET GLOBAL max_connections = 299")
        monkeypatch.setattr(sharing, "PATIENCE", 1)
        with lend(has_failed=True) as third:
            assert third.folder != first.folder and network.namespaces(first.folder) == []
        assert network.namespaces(third.folder) == []
