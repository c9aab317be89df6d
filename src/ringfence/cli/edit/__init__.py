"""`ringfence run`, and the commands that work from its record."""
