"""`ringfence serve`."""
