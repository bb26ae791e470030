"""Two workers run the labs, which mostly wait. Any further one uses that time for the tests that need no lab."""

from xdist.scheduler import LoadScheduling

LABS_AT_ONCE = 2
WITHOUT_A_LAB = ("tests/unit/", "tests/simulation/", "tests/contract/")
BUT_WITH_ONE = ("tests/contract/test_dialects.py", "tests/contract/test_aiomysql_changes.py")
# Neighbours can hand a lab on, and the last few must not keep one worker busy for long.
AT_A_TIME = 4


def needs_a_lab(test):
    return test.startswith(BUT_WITH_ONE) or not test.startswith(WITHOUT_A_LAB)


class Lanes(LoadScheduling):
    def __init__(self, config, log):
        super().__init__(config, log)
        self.maxschedchunk = AT_A_TIME

    def _send_tests(self, node, num):
        labs = [index for index in self.pending if needs_a_lab(self.collection[index])]
        others = [index for index in self.pending if not needs_a_lab(self.collection[index])]
        if self.nodes.index(node) < LABS_AT_ONCE:
            self.pending[:] = labs + others
            super()._send_tests(node, num)
        elif others:
            self.pending[:] = others + labs
            super()._send_tests(node, min(num, len(others)))
        elif not node.shutting_down:
            node.shutdown()


def pytest_xdist_make_scheduler(config, log):
    return Lanes(config, log)
