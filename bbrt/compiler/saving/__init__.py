"""What a .bbrt keeps beside its op list, so that it can be compiled again."""
