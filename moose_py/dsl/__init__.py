"""This package traces Python functions into logical graphs."""
