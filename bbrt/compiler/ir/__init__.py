"""Values, nodes, sizes and element types, and the builder that records them."""
