"""The gRPC worker: one party's server."""
