"""What a tensor can be. Kernels cimport the numbers in the .pxd, and Python imports the same ones from here."""

max_rank = MAX_RANK


def element_names() -> tuple:
    """By number."""
    numbers = {name.lower(): number for name, number in globals().items() if name.isupper()}
    return tuple(sorted(numbers, key=numbers.get))
