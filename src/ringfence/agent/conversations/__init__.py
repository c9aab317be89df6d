"""A history that goes from run to run: its value, its records in a store, and its lock."""
