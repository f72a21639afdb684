"""The numbers by which the compiler tells the reduction and pooling kernels what to compute."""
