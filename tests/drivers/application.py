"""One driver at work in a lab, through the floating IP: a process that writes, and one that reads.

Each prints `ok BEGAN ENDED NUMBER` or `error TEXT` for every try, with times in milliseconds. A row's number is ten
times the time of its write plus the thread, so the newest row that a read finds shows how stale that read is.
"""

import itertools
import os
import subprocess
import threading
import time
from collections import Counter
from typing import NamedTuple

from tests.drivers.catalogue import DRIVERS
from tillerman_lab import access
from tillerman_lab.network import inside
from tillerman_lab.processes import wait_for

STATEMENTS = {
    "INSERT": "INSERT INTO ledger (run, number) VALUES (?, ?)",
    "SELECT": "SELECT number FROM ledger WHERE run = ? ORDER BY id DESC LIMIT 1",
}
PAUSES_MS = {"write": 20, "read": 50}


def now_ms():
    return time.time_ns() // 10**6


class Success(NamedTuple):
    began: int
    ended: int
    number: int


class Worker:
    """It is started again when it ends, as a supervisor would do."""

    def __init__(self, lab, name, role, run):
        self.successes, self.errors, self.output = [], [], []
        self._lab, self._command, self._folder = lab, DRIVERS[name].command, DRIVERS[name].built()
        login = {"HOST": lab.vip, "PORT": getattr(lab, f"{role}_port"), "USER": lab.app.user}
        given = (
            login | STATEMENTS | {"PASSWORD": lab.app.password, "ROLE": role, "RUN": run, "PAUSE_MS": PAUSES_MS[role]}
        )
        self._environment = os.environ | {key: str(value) for key, value in given.items()}
        self._stopped, self._starting, self._process = False, threading.Lock(), None
        self._thread = threading.Thread(target=self._supervise)
        self._thread.start()

    def _supervise(self):
        while True:
            with self._starting, inside(self._lab.client_netns):
                if self._stopped:
                    return
                self._process = subprocess.Popen(
                    f"exec {self._command}",
                    shell=True,
                    cwd=self._folder,
                    env=self._environment,
                    stdout=subprocess.PIPE,
                    stderr=subprocess.STDOUT,
                    text=True,
                )
            with self._process as process:
                self._listen(process.stdout)
            time.sleep(0.02)

    def _listen(self, lines):
        before = len(self.output)
        for line in lines:
            word, _, rest = line.strip().partition(" ")
            if word == "ok":
                self.successes.append(Success(*map(int, rest.split())))
            else:
                (self.errors if word == "error" else self.output).append(rest if word == "error" else line.strip())
        if not self._stopped:
            self.errors.append(f"it has ended: {' '.join(self.output[before:][:1])}")

    def stop(self):
        with self._starting:
            self._stopped = True
            if self._process:
                self._process.kill()
        self._thread.join()

    def wait_for_success(self):
        """Of a try that begins from now on."""
        since = now_ms()

        def succeeded():
            return self.successes and self.successes[-1].began > since

        try:
            wait_for("a client to succeed", succeeded, pause=0.02)
        except Exception:
            print(self._command, self.errors[-3:], self.output[-10:])
            raise


class Application:
    def __init__(self, lab, name):
        self.name, self._lab, self._run = name, lab, list(DRIVERS).index(name) + 1

    def __enter__(self):
        self.writer, self.reader = (Worker(self._lab, self.name, role, self._run) for role in ("write", "read"))
        return self

    def __exit__(self, *_):
        self.writer.stop()
        self.reader.stop()

    def wait_until_it_works(self):
        self.writer.wait_for_success()
        self.reader.wait_for_success()

    def pause_ms(self, since):
        """The longest time without an acknowledged write."""
        ends = sorted([since, *(one.ended for one in self.writer.successes if one.ended > since)])
        return max(later - earlier for earlier, later in itertools.pairwise(ends))

    def staleness_ms(self, since):
        """Of the stalest read: for how long a newer row than it found had been acknowledged."""
        writes, reads = sorted(self.writer.successes), [one for one in self.reader.successes if one.began > since]

        def missed_at(read):
            return next((one.ended for one in writes if one.number // 10 > read.number // 10), read.began)

        return max(
            read.began - missed_at(read) for read in sorted(reads, key=lambda one: one.number / 10 - one.began)[:20]
        )

    def lost_and_doubled(self):
        acknowledged = {one.number for one in self.writer.successes}
        primary = access.status(self._lab)["primary"]
        found = access.sql(self._lab, primary, f"SELECT number FROM app.ledger WHERE run = {self._run}")
        rows = Counter(row["number"] for row in found)
        return len(acknowledged - rows.keys()), sum(count > 1 for count in rows.values())
