"""The kernel interface, vectors and maths."""
