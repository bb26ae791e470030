"""Renders keepalived's settings, writes its track file, and reads who holds the address. Internal."""
