from itertools import accumulate

import pytest

from tillerman_cli.demo_view import conclude
from tillerman_core.errors import TillermanError
from tillerman_lab.client import next_slowdown
from tillerman_lab.ledger import Account, account, longest_gap


def test_every_row_is_accounted_for():
    assert account(6, acknowledged=[1, 2, 3], found=[1, 3, 3, 4, 9]) == Account(
        acknowledged=3, lost=[2], doubled=[3], invented=[9], unanswered_present=1, unanswered_absent=2
    )


@pytest.mark.parametrize("found", [[1], [1, 2, 2], [1, 2, 3, 3]])
def test_demo_fails_on_a_lost_or_doubled_write(found):
    conclude(account(3, [1, 2], [1, 2]))
    with pytest.raises(TillermanError):
        conclude(account(3, [1, 2], found))


@pytest.mark.parametrize(("successes", "gap"), [([0, 9, 14, 15, 19], 5), ([11, 12], 8), ([], 10), ([10, 20, 99], 10)])
def test_gap_runs_from_the_last_success_before_the_fault(successes, gap):
    assert longest_gap(successes, start=10, end=20) == gap


def test_load_eases_off_while_a_lag_grows_and_until_it_is_gone():
    lags = [0.9, 2, 12, 60, 3, 0.5, 0.2]
    assert list(accumulate(lags, next_slowdown, initial=1))[1:] == [1, 5, 12, 20, 20, 20, 1]
