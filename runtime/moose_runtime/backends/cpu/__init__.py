"""The default back end, which fuses elementwise instructions into calls of the vector machine (`kernels.machine`).

`backend` takes a graph through `simplify` and then through the one `planner`, with one of two allocators.
`array_allocator` suits large arrays, and its steps are in `batch`. `buffer_allocator` suits small ones, and its steps
are in `stretch`. Both have the `assembler` write the machine's code.
"""
