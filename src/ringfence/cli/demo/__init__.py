"""`ringfence demo`."""
