"""Serving tools to other clients."""
