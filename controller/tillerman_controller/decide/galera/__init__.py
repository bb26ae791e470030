"""The rules for a Galera cluster. Galera keeps the data safe; these choose where the clients go."""
