"""Quantized types."""
