"""What both daemons need: logging, supervised tasks and chat delivery. Internal."""
