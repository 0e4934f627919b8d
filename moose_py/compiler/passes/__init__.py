"""The rewriter, and the patterns that it applies to logical graphs."""
