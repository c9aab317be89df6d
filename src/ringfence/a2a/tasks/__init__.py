"""A2A's tasks: its methods, and the two places where tasks are kept."""
