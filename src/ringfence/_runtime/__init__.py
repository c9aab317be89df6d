"""Private plumbing: crossing threads, event loops and forks, and taking turns."""
