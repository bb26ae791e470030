"""Real clusters in network namespaces, their faults, the checking client and the demo. Internal."""
