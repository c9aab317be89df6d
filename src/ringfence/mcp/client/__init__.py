"""Using the tools of other servers."""
