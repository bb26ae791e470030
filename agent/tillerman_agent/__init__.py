"""The daemon on a proxy host. Internal."""
