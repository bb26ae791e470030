"""Keeps a current picture of the servers and the agents."""
