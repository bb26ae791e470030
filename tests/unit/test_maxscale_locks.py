import pytest

from tillerman_maxscale.locks import may_hold_a_lock


@pytest.mark.parametrize(
    ("statements", "holds"),
    [
        (["select get_lock ('a', 0)"], True),
        (["DO GET_LOCK('a', 0)", "DO RELEASE_LOCK('a')"], False),
        (["SELECT GET_LOCK('a', 0), GET_LOCK('b', 0)", "DO RELEASE_LOCK('a')"], True),
        (["DO RELEASE_LOCK('a')", "DO GET_LOCK('a', 0)"], True),
        (["DO GET_LOCK('a', 0), GET_LOCK('b', 0)", "DO RELEASE_ALL_LOCKS()"], False),
        (["LOCK TABLE t WRITE"], True),
        (["LOCK TABLES t READ", "UNLOCK TABLES"], False),
        (["SELECT forget_lock(1) FROM t LOCK IN SHARE MODE"], False),
    ],
)
def test_last_statements_show_a_lock_that_was_not_given_up(statements, holds):
    assert may_hold_a_lock(statements) == holds
