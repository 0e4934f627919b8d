"""Byte streams between hosts, and the gRPC and TLS that carry them."""
