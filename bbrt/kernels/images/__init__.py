"""Convolutions, pooling, resizing and regions."""
