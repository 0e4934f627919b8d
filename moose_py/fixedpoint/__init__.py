"""Fixed-point math, written once over a few primitives, for Host, Mirrored and Replicated alike."""
