"""The protocols, which turn each primitive of a placement into the kernel calls and messages of its hosts."""
