"""Talks to MySQL and MariaDB servers. All their SQL is here. Internal."""
