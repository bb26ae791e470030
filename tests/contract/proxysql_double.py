"""As much of ProxySQL 2.7.1 as the driver uses: SQLite behind the MySQL protocol, with LOAD and SAVE."""

import sqlite3

from mysql_mimic import MysqlServer, Session
from mysql_mimic.errors import ErrorCode, MysqlError

from tillerman_proxysql.multiplexing import rules
from tillerman_proxysql.rows import insert

SERVERS = """(
    hostgroup_id INT NOT NULL DEFAULT 0, hostname VARCHAR NOT NULL, port INT NOT NULL DEFAULT 3306,
    gtid_port INT NOT NULL DEFAULT 0,
    status VARCHAR CHECK (UPPER(status) IN ('ONLINE','SHUNNED','OFFLINE_SOFT', 'OFFLINE_HARD')) DEFAULT 'ONLINE',
    weight INT DEFAULT 1, compression INT DEFAULT 0, max_connections INT DEFAULT 1000,
    max_replication_lag INT CHECK (max_replication_lag >= 0 AND max_replication_lag <= 126144000) DEFAULT 0,
    use_ssl INT DEFAULT 0, max_latency_ms INT DEFAULT 0, comment VARCHAR DEFAULT '',
    PRIMARY KEY (hostgroup_id, hostname, port))"""
PAIRS = """(writer_hostgroup INT,
    reader_hostgroup INT CHECK (reader_hostgroup<>writer_hostgroup AND reader_hostgroup>=0),
    check_type DEFAULT 'read_only', comment DEFAULT '')"""
RULES = """(rule_id INT, active INT, retries, mirror_hostgroup, destination_hostgroup, match_digest, match_pattern,
    replace_pattern, multiplex, comment)"""
SCHEMA = f"""
    ATTACH ':memory:' AS disk; ATTACH ':memory:' AS monitor;
    CREATE TABLE mysql_servers {SERVERS}; CREATE TABLE disk.mysql_servers {SERVERS};
    CREATE TABLE loaded {SERVERS}; CREATE TABLE runtime_mysql_servers {SERVERS};
    CREATE TABLE mysql_replication_hostgroups {PAIRS}; CREATE TABLE runtime_mysql_replication_hostgroups {PAIRS};
    CREATE TABLE runtime_checksums_values (name, version);
    INSERT INTO runtime_checksums_values VALUES ('mysql_servers', 1);
    CREATE TABLE runtime_global_variables (variable_name, variable_value);
    INSERT INTO runtime_global_variables VALUES ('mysql-query_retries_on_failure', '0'),
        ('mysql-monitor_replication_lag_interval', '1000');
    CREATE TABLE disk.mysql_replication_hostgroups {PAIRS};
    CREATE TABLE runtime_mysql_query_rules {RULES}; CREATE TABLE disk.mysql_query_rules {RULES};
    {insert("runtime_mysql_query_rules", *rules())}; {insert("disk.mysql_query_rules", *rules())};
    CREATE TABLE runtime_mysql_users (username, fast_forward, default_hostgroup);
    CREATE TABLE stats_mysql_connection_pool (hostgroup, srv_host, srv_port, ConnUsed);
    CREATE TABLE monitor.mysql_server_replication_lag_log (hostname, port, time_start_us, repl_lag);
"""


def copy(source, target):
    return f"DELETE FROM {target}; INSERT INTO {target} SELECT * FROM {source};"


COMMANDS = {
    "LOAD MYSQL SERVERS TO RUNTIME": copy("mysql_servers", "loaded")
    + copy("mysql_replication_hostgroups", "runtime_mysql_replication_hostgroups")
    + "UPDATE loaded SET status = UPPER(status), max_replication_lag = CAST(max_replication_lag AS INT);"
    "DELETE FROM loaded WHERE status = 'OFFLINE_HARD'; UPDATE runtime_checksums_values SET version = version + 1;",
    "SAVE MYSQL SERVERS TO DISK": copy("main.mysql_servers", "disk.mysql_servers"),
    "LOAD MYSQL SERVERS FROM DISK": copy("disk.mysql_servers", "main.mysql_servers"),
    "SAVE MYSQL SERVERS FROM RUNTIME": copy("loaded", "mysql_servers")
    + "UPDATE mysql_servers SET status = 'ONLINE' WHERE status = 'SHUNNED';",
} | dict.fromkeys(["BEGIN", "COMMIT", "ROLLBACK", "SET AUTOCOMMIT = 0", "SET NAMES utf8mb4"], "")


class ProxysqlDouble:
    def __init__(self):
        self._db = sqlite3.connect(":memory:", isolation_level=None)
        self._db.executescript(SCHEMA)
        self._connections = []

    def answer(self, sql):
        if sql == "select @@version_comment limit 1":
            sql = "SELECT '(ProxySQL Admin Module)'"
        try:
            if sql in COMMANDS:
                self._db.executescript(COMMANDS[sql])
                return None
            self._db.executescript(copy("loaded", "runtime_mysql_servers"))
            # Only the first of several statements runs.
            ends = [at for at, char in enumerate(sql) if char == ";" and sqlite3.complete_statement(sql[: at + 1])]
            cursor = self._db.execute(sql[: ends[0]] if ends else sql)
        except sqlite3.Error as error:
            raise MysqlError(f"ProxySQL Admin Error: {error}", ErrorCode.ACCESS_DENIED_ERROR) from None
        rows = [[None if value is None else str(value) for value in row] for row in cursor]
        return (rows, [column[0] for column in cursor.description]) if cursor.description else None

    async def start(self, port):
        double = self

        class AdminSession(Session):
            async def init(self, connection):
                double._connections.append(connection)

            async def handle_query(self, sql, attrs):
                return double.answer(sql)

        self._server = MysqlServer(session_factory=AdminSession)
        await self._server.start_server(host="127.0.0.1", port=port)

    def stop(self):
        self._server.close()
        for connection in self._connections:
            connection.stream.writer.close()
