"""The REST API and the link to the agents."""
