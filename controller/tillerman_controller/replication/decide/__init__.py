"""Replication's decisions. No I/O."""
