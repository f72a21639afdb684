"""The functions that host instructions call, one module per family."""
