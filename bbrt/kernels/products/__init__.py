"""Tiles, epilogues, and the matrix products built on them."""
