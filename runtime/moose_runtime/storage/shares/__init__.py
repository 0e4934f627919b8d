"""This package keeps one party's shares of stored secrets, and decides which save of a secret counts."""
