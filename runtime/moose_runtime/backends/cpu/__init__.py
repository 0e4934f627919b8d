"""Runs of elementwise instructions as single calls of the vector machine, which give the same bits as their kernels."""
