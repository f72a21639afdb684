"""Runs programs. Imports NumPy and the standard library only."""
