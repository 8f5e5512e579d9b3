"""The lazy graph: nodes, the primitives that they apply, and the rules for their placement."""
