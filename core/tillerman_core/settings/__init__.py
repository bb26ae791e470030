"""The settings files: their types, and reading them."""
