"""The MaxScale driver. Internal."""
