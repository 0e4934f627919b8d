"""Channels that gRPC calls carry, which every worker offers."""
