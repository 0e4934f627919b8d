"""This package has the fixed-point algorithms, written once over a few primitives, for every placement alike.

A value of `fixed(integ, frac)` is a whole number of steps of 2^-frac. Where an algorithm has a choice to make, it asks
the cost model of `current_strategy()`, and so knows nothing of any one protocol.
"""
