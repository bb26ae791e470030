"""The `tillerman` command. Internal."""
