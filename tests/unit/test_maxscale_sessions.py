import pytest

from tillerman_maxscale.sessions import computes_a_user_variable, may_hold_a_lock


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


@pytest.mark.parametrize(
    ("statement", "computes"),
    [
        ("SET @id = UUID()", True),
        ("set @a = 1, @n=@n+1", True),
        ("SET @n = 1 + @n", True),
        ("SELECT COUNT(*) INTO @rows FROM t", True),
        ("SELECT @top := MAX(id) FROM t", True),
        ("SET @a = 7, @b = 'it''s', @c = NULL", False),
        ("SET @tenant := -1.5;", False),
        ("SET @@session.sql_mode = CONCAT(@@sql_mode, ',ANSI')", False),
        ("SELECT 1 FROM t WHERE @a = id", False),
        ("INSERT INTO t VALUES ('written INTO @home', 'x@y := z')", False),
    ],
)
def test_last_statements_show_a_variable_that_a_replay_could_change(statement, computes):
    assert computes_a_user_variable([statement]) == computes
