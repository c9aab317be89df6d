"""Decides what is a finding, of which kind, and how serious."""
