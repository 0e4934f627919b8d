"""The logical graph: dtypes, placements, nodes, the op table, and the text and protobuf forms."""
