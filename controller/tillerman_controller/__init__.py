"""The central daemon. Internal."""
