import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support import one_message, recorded, tillerman
from tillerman_core import gtid
from tillerman_core.gtid import MAX_TEXT_LENGTH, GtidError, GtidSet

parse = GtidSet.parse
U, V = "8e349184-bc14-11e3-8d4c-0800272864ba", "8e3648e4-bc14-11e3-8d4c-0800272864ba"


def test_every_recorded_answer_of_mysql_agrees():
    cases = recorded("gtid-mysql.jsonl")
    assert len(cases) == 300
    for case in cases:
        a, b = parse(case["a"]), parse(case["b"])
        # The server puts a line break after each comma.
        assert str(a - b) == case["a_minus_b"].replace(",\n", ","), case
        assert (a <= b) == case["a_subset_of_b"], case


@pytest.mark.parametrize("text", [case["text"] for case in recorded("gtid-mysql-invalid.jsonl")])
def test_what_mysql_refuses_is_refused(text):
    with pytest.raises(GtidError, match="malformed GTID set"):
        parse(text, "mysql")


@pytest.mark.parametrize("text", ["0-1", "0-1-2-3", "0-1-x", "4294967296-1-1", f"0-1-{2**64}", f"0-1-5,{U}:1", "0-1-٣"])
def test_malformed_mariadb_sets_are_refused(text):
    with pytest.raises(GtidError, match="malformed GTID set"):
        parse(text)


@pytest.mark.parametrize("numbers", ["5-3", "1-", "010", "0x10"])
def test_oddities_that_mysql_reads_in_a_surprising_way_are_refused(numbers):
    with pytest.raises(GtidError):
        parse(f"{U}:{numbers}")


def test_oversized_set_is_refused():
    with pytest.raises(GtidError, match="at most"):
        parse(" " * (MAX_TEXT_LENGTH + 1))


gtids = st.frozensets(st.tuples(st.sampled_from([U, V]), st.sampled_from(["", ":a", ":b"]), st.integers(1, 25)))


def as_set(members):
    return parse(",".join(f"{uuid}{tag}:{number}" for uuid, tag, number in members))


@given(gtids, gtids)
def test_arithmetic_is_that_of_plain_sets(a, b):
    assert as_set(a) - as_set(b) == as_set(a - b)
    assert as_set(a) | as_set(b) == as_set(a | b)
    assert as_set(b).reaches(as_set(a)) == (a <= b)
    assert as_set(a).size() == len(a)
    assert {one for one in a | b if as_set(a).holds((one[0], one[1][1:]), one[2])} == a
    assert parse(str(as_set(a))) == parse(",".join(as_set(a).each_mysql_gtid())) == as_set(a)


@pytest.mark.parametrize(
    ("replica", "primary", "difference"),
    [
        ("0-21-3,0-22-4", "0-21-3", "0-22-4"),
        ("0-22-4,0-21-6", "0-21-6", "0-22-4"),
        ("0-21-5,7-22-1", "0-21-9", "7-22-1"),
        ("0-21-8", "0-21-5,0-22-9", "0-21-8"),
        ("0-21-3", "0-21-9", ""),
        (" 1-2-10 , 0-1-9,0-3-2", "", "0-3-2,0-1-9,1-2-10"),
    ],
)
def test_mariadb_difference_is_per_domain_and_server(replica, primary, difference):
    assert str(parse(replica) - parse(primary)) == difference


def test_mariadb_position_reaches_across_a_change_of_primary():
    assert parse("0-1-90,0-2-105").reaches(parse("0-1-100,0-2-103"))
    assert not parse("0-2-105").reaches(parse("0-2-103,1-2-1"))


def test_subtract_command():
    done = tillerman("gtid", "subtract", f"{U}:1-29,{V}:1-9", f"{U}:1-30,{V}:1-7")
    assert (done.returncode, done.stdout) == (0, f"{V}:8-9\n")
    assert "'1-x' is neither a tag nor a range" in one_message(tillerman("gtid", "subtract", f"{U}:1-x", ""), 2)
    assert "two of one kind" in one_message(tillerman("gtid", "subtract", f"{U}:1", "0-1-1"), 2)


def test_sources_that_have_not_changed_are_parsed_once_and_a_changed_one_is_not_missed():
    past = f"{U}:" + ":".join(map(str, range(1, 2000, 2)))
    before, after = parse(f"{past},{V}:1-5"), parse(f"{past},\n{V}:1-7")
    assert dict(before.streams)[U, ""] is dict(after.streams)[U, ""]
    assert (str(after - before), before | after, before - after) == (f"{V}:6-7", after, parse(""))
    assert str(after - parse(f"{past.removesuffix(':1999')},{V}:1-7")) == f"{U}:1999"


def test_what_is_remembered_of_parsed_sets_is_bounded():
    remembered = gtid._Elements(gtid._read_mysql)
    [ended] = remembered.parts_of(f"{V}:1-9")
    for number in range(1, 10_000):
        assert remembered.parts_of(f"{V}:1-9,{U}:1-{number}")[0] is ended
    assert len(remembered._young) + len(remembered._old) < 4100


def test_long_set_is_abridged_with_its_size():
    long = parse(f"{U}:" + ":".join(map(str, range(1, 4000, 2))))
    assert long.abridged().endswith("... (2,000 transactions)") and len(long.abridged()) < 600
    assert parse(f"{U}:1-3").abridged() == f"{U}:1-3"


def test_set_is_read_as_people_paste_it():
    as_printed = f"{U}:1-29,\\n{V}:1-9"
    for typed, piped in ((as_printed, ""), (f"'{as_printed}'", ""), ("-", f'\ufeff"{U}:1-29,\r\n{V}:1-9"\r\n')):
        assert tillerman("gtid", "subtract", typed, f"{U}:1-30,{V}:1-7", piped=piped).stdout == f"{V}:8-9\n"
    assert "standard input must have a GTID set" in one_message(
        tillerman("gtid", "subtract", "-", "-", piped="0-1-1"), 2
    )
