"""One primary, and replicas that follow it by GTID."""
