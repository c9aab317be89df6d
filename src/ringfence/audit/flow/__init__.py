"""Joins what the scanner noted across files: names, calls, lifetimes, and where values go."""
