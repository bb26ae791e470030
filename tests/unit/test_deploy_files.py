import pytest

from tillerman_core.errors import UsageError
from tillerman_deploy.files import heartbeat, render
from tillerman_lab.model import Account


@pytest.mark.parametrize("password", ['a"b', "a;b", "a:b"])
def test_password_that_would_leave_proxysql_with_its_default_is_refused(password):
    with pytest.raises(UsageError, match="ProxySQL cannot take") as caught:
        render("proxysql.cnf", admin=Account(user="agent", password=password))
    assert password not in str(caught.value)


@pytest.mark.parametrize(("timing", "line"), [("steady", "interval=0.5"), ("fast", "interval=0.1")])
def test_pt_heartbeat_beats_ten_times_in_the_timings_max_lag(timing, line):
    assert line in heartbeat("meta.heartbeat", 3306, timing, "beat", "secret")["heartbeat.conf"].splitlines()
