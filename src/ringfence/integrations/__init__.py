"""Request contexts for schedulers, workers and web frameworks."""
