"""The files that users keep: programs, plans, manifests and records of approvals, each with a format version."""
