"""What goes onto hosts: accounts, option files and proxy settings. Internal."""
