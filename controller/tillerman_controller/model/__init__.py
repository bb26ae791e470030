"""What is stored about a cluster, and what is seen of it. No I/O."""
