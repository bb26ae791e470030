"""What every topology needs to change a cluster: its connections, repairs, and the checklist of a promotion."""
