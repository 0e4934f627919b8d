"""Finds things out about a graph without its parties: by reading it, or by replaying it in this process."""
