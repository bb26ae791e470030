"""The HAProxy driver. Internal."""
