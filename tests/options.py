"""A plugin rather than a conftest, so that pytest knows these before it takes a folder for a test path."""

from pathlib import Path


def pytest_addoption(parser):
    parser.addoption("--mysql-home", action="append", type=Path, help="a folder with bin/mysqld; may be repeated")
    parser.addoption("--require-all", action="store_true", help="fail unless the lab can run MariaDB and MySQL 8.4")
    parser.addoption("--whole-matrix", action="store_true", help="run each test on each database and behind each proxy")
