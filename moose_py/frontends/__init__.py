"""Importers of other formats. They emit DSL ops, so what they import runs on any placement."""
