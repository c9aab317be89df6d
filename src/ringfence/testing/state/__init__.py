"""A project's module and class state: reading it, and telling what has changed."""
