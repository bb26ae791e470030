"""One real database server on the loopback interface, with no lab around it."""

import getpass
import socket
import subprocess

import pymysql

from tillerman_core.gtid import GtidSet
from tillerman_core.settings.values import Address
from tillerman_lab import programs
from tillerman_lab.processes import wait_for
from tillerman_mysql import accounts, statements
from tillerman_mysql.connection import Login

HEARTBEAT = "meta.heartbeat"
_OPTIONS = """[mysqld]
user = {user}
datadir = {folder}/data
tmpdir = {folder}
socket = {folder}/mysql.sock
log_error = {folder}/error.log
bind_address = 127.0.0.1
port = {port}
skip_name_resolve = ON
performance_schema = OFF
innodb_buffer_pool_size = 64M
innodb_use_native_aio = OFF
max_allowed_packet = 16M
server_id = 1
binlog_format = ROW
sync_binlog = 1
"""
_OPTIONS_BY_FLAVOR = {
    "mysql": "mysqlx = OFF\ninnodb_redo_log_capacity = 32M\ngtid_mode = ON\nenforce_gtid_consistency = ON\n",
    "mariadb": "innodb_log_file_size = 32M\ngtid_strict_mode = ON\nlog_slave_updates = ON\n",
}


class LoneServer:
    """tillerman's account has just the privileges that the product lists. `sql` runs as root."""

    def __init__(self, flavor, home, folder):
        self.flavor, self.folder, self.is_mysql = flavor, folder, flavor == "mysql"
        self._home = home
        self._program = home / "bin" / "mysqld" if self.is_mysql else programs.which("mariadbd")
        self._defaults = f"--defaults-file={folder}/my.cnf"
        self._process = self._root = None
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.login = Login(Address(*free.getsockname()), "tillerman", "secret")

    def install(self):
        options = _OPTIONS.format(user=getpass.getuser(), folder=self.folder, port=self.login.address.port)
        (self.folder / "my.cnf").write_text(options + _OPTIONS_BY_FLAVOR[self.flavor])
        if self.is_mysql:
            programs.run(self._program, self._defaults, "--initialize-insecure", "--skip-log-bin")
        else:
            options = ["--force", "--skip-test-db", "--auth-root-authentication-method=normal"]
            programs.run(programs.which("mariadb-install-db"), self._defaults, *options)
        self.start()
        version = programs.mysql_release(self._home) if self.is_mysql else ()
        grants = accounts.of_controller(self.flavor, version, HEARTBEAT)
        self.sql(*statements.create_heartbeat_table(HEARTBEAT))
        self.sql(*accounts.create(accounts.Account(self.login.user, "%"), self.login.password, grants))

    def start(self):
        command = [self._program, self._defaults, "--log-bin=binlog", "--read-only"]
        self._process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        self._root = wait_for("the server to start", self._connect_if_up)

    def kill(self):
        if self._process:
            self._process.kill()
            self._process.wait()

    def connect(self):
        socket_file = str(self.folder / "mysql.sock")
        return pymysql.connect(unix_socket=socket_file, user="root", autocommit=True, read_timeout=60)

    def _connect_if_up(self):
        assert self._process.poll() is None, (self.folder / "error.log").read_text()
        try:
            return self.connect()
        except pymysql.OperationalError:
            return None

    def new_session(self):
        self._root.close()
        self._root = self.connect()

    def sql(self, *statements):
        """Run statements in turn, and return the last one's rows."""
        with self._root.cursor() as cursor:
            for statement in statements:
                cursor.execute(statement)
            return list(cursor.fetchall())

    def value(self, query):
        return self.sql(query)[0][0]

    def executed(self):
        variable = "gtid_executed" if self.is_mysql else "gtid_binlog_state"
        return GtidSet.parse(self.value(f"SELECT @@global.{variable}"), self.flavor)
