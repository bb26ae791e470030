"""The real drivers, and how each one's client is built and started. No client sets any option but its login."""

import hashlib
import shutil
import sys
from dataclasses import dataclass
from pathlib import Path

from tillerman_lab import programs

CLIENTS = Path(__file__).with_name("clients")


@dataclass(frozen=True)
class Driver:
    title: str
    command: str
    build: str = ""

    @property
    def missing(self):
        """The programs that it needs, and that are not on PATH."""
        return [
            name
            for line in (self.command, self.build)
            for name in line.split()[:1]
            if name.isalpha() and not shutil.which(name)
        ]

    def built(self):
        """A folder in which its command runs. It is kept until a client changes."""
        sources = sorted(path for path in CLIENTS.iterdir() if path.is_file())
        stamp = hashlib.sha256(b"".join([self.build.encode(), *map(Path.read_bytes, sources)])).hexdigest()[:12]
        folder = Path.home() / ".cache" / "tillerman" / "drivers" / stamp
        if not (folder / "built").exists():
            shutil.copytree(CLIENTS, folder, dirs_exist_ok=True)
            programs.run("sh", "-ec", f'cd "$0"; {self.build or "true"}; touch built', folder, timeout=600)
        return folder


_JAVA = "java -XX:TieredStopAtLevel=1 -XX:+UseSerialGC -cp '.:target/dependency/*' Client"
_MAVEN = "mvn --quiet --batch-mode dependency:copy-dependencies && javac -cp 'target/dependency/*' Client.java"
_SYSBENCH = (
    "sysbench client.lua run --threads=2 --time=0 --verbosity=1 --mysql-db=app"
    " --mysql-host=$HOST --mysql-port=$PORT --mysql-user=$USER --mysql-password=$PASSWORD"
)
DRIVERS = {
    "connector-j": Driver("HikariCP with Connector/J", f"{_JAVA} mysql", _MAVEN),
    "mariadb-j": Driver("HikariCP with MariaDB Connector/J", f"{_JAVA} mariadb", _MAVEN),
    "django": Driver("Django", f"{sys.executable} client.py django"),
    "sqlalchemy": Driver("SQLAlchemy", f"{sys.executable} client.py sqlalchemy"),
    "go": Driver("Go's `database/sql`", "./client", "go mod tidy && go build -buildvcs=false -o client client.go"),
    "mysql2": Driver("Node's mysql2", "node client.js", "npm install --silent --no-audit --no-fund"),
    "pdo": Driver("PHP's PDO", "php client.php"),
    "sysbench": Driver("sysbench, prepared", _SYSBENCH),
    "sysbench-text": Driver("sysbench, not prepared", f"{_SYSBENCH} --db-ps-mode=disable"),
}
