"""This package defines the logical graph: dtypes, placements, nodes, the op table, and the graph's stored forms."""
