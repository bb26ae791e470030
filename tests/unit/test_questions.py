"""How the sessions in a switchover's way are named."""

from tillerman_agent.questions import name_by_user_and_host
from tillerman_core.proxy import TiedSession
from tillerman_core.route import MAX_NAMED_CLIENTS, Answer


def test_large_pool_hides_no_other_client():
    pool = [TiedSession(number, f"shop@10.0.0.1:{number}", ("a user variable",), age=number) for number in range(500)]
    lock = TiedSession(900, "shop@10.0.0.1:900", ("a named lock",), age=0)
    cron = TiedSession(901, "cron@10.0.0.2:901", ("a user variable",), age=0)
    assert name_by_user_and_host([*pool, lock, cron]) == [
        "shop@10.0.0.1:499 (session 499) has a user variable, as do 499 more from shop@10.0.0.1",
        "shop@10.0.0.1:900 (session 900) has a named lock",
        "cron@10.0.0.2:901 (session 901) has a user variable",
    ]


def test_those_that_do_not_fit_an_answer_are_counted():
    hosts = range(MAX_NAMED_CLIENTS + 3)
    sessions = [TiedSession(1, f"shop@10.0.0.{host}:{port}", ("a named lock",), 0) for host in hosts for port in (1, 2)]
    assert Answer(order="a", sessions=name_by_user_and_host(sessions)).sessions[-1] == "6 more have state too"
