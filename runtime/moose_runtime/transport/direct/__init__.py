"""Channels that direct TCP links carry, which are faster than gRPC."""
