"""GTID sets, shared models and settings. Internal."""
