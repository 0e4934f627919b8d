"""This package reads and writes the files that users keep: programs, plans, manifests and records of approvals."""
