"""From a graph of kernel calls to the op list: views, jumps, memory and registers."""
