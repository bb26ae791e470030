"""The benchmark: tillerman beside its peers and the floor, under one load and one checking client."""
