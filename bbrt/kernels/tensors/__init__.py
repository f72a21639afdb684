"""Element-wise work, movement, indexing, reductions and sorting."""
