"""The wire formats. Each is pure: a turn to a JSON body, and a stream's events to a reply."""
