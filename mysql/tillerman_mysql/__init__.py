"""Talks to MySQL and MariaDB servers, and holds the SQL for both. Internal."""
