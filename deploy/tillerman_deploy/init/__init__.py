"""`tillerman init`: finds a running cluster, and writes what tillerman needs for it. It changes no server."""
