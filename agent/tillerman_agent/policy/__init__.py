"""The agent's pure decisions."""
