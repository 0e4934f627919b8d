"""The caller's side of a run: in threads, or on gRPC workers."""
