"""Talks to MySQL and MariaDB servers. All that the daemons send them is here. Internal."""
