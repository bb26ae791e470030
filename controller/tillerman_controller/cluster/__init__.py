"""A cluster's loop, people's requests, and which controller leads it."""
