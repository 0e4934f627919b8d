"""From one logical graph to a physical graph for each party. `pipeline` lists the passes."""
