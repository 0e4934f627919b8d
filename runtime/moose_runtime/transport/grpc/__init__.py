"""Channels that gRPC calls carry."""
