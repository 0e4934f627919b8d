"""Replicated secret sharing among three semi-honest parties, of whom at most one is corrupt.

Each protocol is one function that speaks for all three. Costs are for one element of a k-bit ring.
"""
