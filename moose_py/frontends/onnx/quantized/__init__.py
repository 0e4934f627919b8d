"""Quantized models, whose values stay integers from one quantizer to the next."""
