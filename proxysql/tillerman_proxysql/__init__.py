"""The ProxySQL driver. Internal."""
