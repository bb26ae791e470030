"""Django or SQLAlchemy, each over mysqlclient, as a worker that runs for long."""

import os
import sys
import threading
import time
from contextlib import contextmanager, nullcontext

HOST, PORT, USER, PASSWORD, ROLE = (os.environ[name] for name in ("HOST", "PORT", "USER", "PASSWORD", "ROLE"))


def django():
    from django.conf import settings
    from django.db import Error, close_old_connections, connection, transaction

    login = {"HOST": HOST, "PORT": PORT, "USER": USER, "PASSWORD": PASSWORD, "NAME": "app"}
    settings.configure(DATABASES={"default": {"ENGINE": "django.db.backends.mysql", **login}})

    @contextmanager
    def runner(in_transaction):
        try:
            with transaction.atomic() if in_transaction else nullcontext(), connection.cursor() as cursor:
                yield lambda *statement: (cursor.execute(*statement), cursor.fetchall())[1]
        except Error:
            close_old_connections()
            raise

    return runner, Error


def sqlalchemy():
    from sqlalchemy import URL, create_engine
    from sqlalchemy.exc import SQLAlchemyError

    engine = create_engine(URL.create("mysql", USER, PASSWORD, HOST, int(PORT), "app"))

    @contextmanager
    def runner(_):
        with engine.begin() as connection:
            yield lambda *statement: list(rows) if (rows := connection.exec_driver_sql(*statement)).returns_rows else []

    return runner, SQLAlchemyError


def work(thread):
    run, (insert, select) = int(os.environ["RUN"]), (os.environ[one].replace("?", "%s") for one in ("INSERT", "SELECT"))
    while True:
        began = time.time_ns() // 10**6
        try:
            with runner(thread == 1) as execute:
                if ROLE == "read":
                    number = max((row[0] for row in execute(select, (run,))), default=0)
                else:
                    execute(insert, (run, number := began * 10 + thread))
            line = f"ok {began} {time.time_ns() // 10**6} {number}"
        except failure as error:
            line = f"error {type(error).__name__} {str(error).splitlines()[0]}"
        os.write(1, f"{line}\n".encode())
        time.sleep(int(os.environ["PAUSE_MS"]) / 1000)


runner, failure = {"django": django, "sqlalchemy": sqlalchemy}[sys.argv[1]]()
for number in range(2):
    threading.Thread(target=work, args=(number,)).start()
