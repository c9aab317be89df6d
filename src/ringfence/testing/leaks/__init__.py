"""`check_isolation` and its parts."""
