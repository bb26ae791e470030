"""Replication's operations."""
