"""Tracing Python functions into logical graphs."""
