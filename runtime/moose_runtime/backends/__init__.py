"""The back ends, each of which runs the kernels of a physical graph in its own way and gives the same bits."""
