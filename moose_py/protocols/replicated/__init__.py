"""This package is replicated secret sharing among three semi-honest parties, of whom at most one is corrupt.

`protocol` is the only way in from outside. Each function here speaks for all three parties, in the roles that `shares`
explains. Costs are for one element of a k-bit ring, summed over the parties.
"""
