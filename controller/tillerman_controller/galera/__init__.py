"""A Galera cluster. Galera keeps the data safe, and tillerman chooses where the clients go."""
