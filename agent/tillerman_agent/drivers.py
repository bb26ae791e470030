"""Creates the proxy driver that the settings name. The others are not imported, to save memory."""

from functools import partial

from tillerman_agent.servers import login_to
from tillerman_core.proxy import ProxyDriver
from tillerman_core.settings.agent import AgentSettings


def create_driver(settings: AgentSettings) -> ProxyDriver:
    if settings.proxysql:
        from tillerman_agent.handover import note_originals_if_possible, note_variable_if_possible
        from tillerman_proxysql.driver import ProxysqlDriver

        notes = partial(note_originals_if_possible, settings), partial(note_variable_if_possible, settings)
        return ProxysqlDriver(settings.proxysql, settings.places(), settings.probe_timeout, *notes)
    if settings.maxscale:
        from tillerman_maxscale.driver import MaxscaleDriver
        from tillerman_mysql.locks import LockReader

        monitors = {name: cluster.monitor or "" for name, cluster in settings.clusters.items()}
        locks = {name: LockReader(partial(login_to, cluster)) for name, cluster in settings.clusters.items()}
        return MaxscaleDriver(settings.maxscale, settings.places(), monitors, settings.probe_timeout, locks)
    from tillerman_haproxy.driver import HaproxyDriver

    assert settings.haproxy is not None
    return HaproxyDriver(settings.haproxy, settings.places(), settings.probe_timeout)
