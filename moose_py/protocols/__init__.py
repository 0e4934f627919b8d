"""A protocol turns each primitive of a placement into the kernel calls and messages of its hosts.

`interface` says what a protocol provides, and `registry` says which one serves each kind of placement.
"""
