"""The compiler turns one logical graph into a physical graph for each host. `pipeline` lists its passes."""
