"""Galera's decisions. No I/O."""
