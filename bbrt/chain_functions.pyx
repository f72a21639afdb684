"""The functions of an element-wise chain. Kernels cimport the enum in the .pxd; the compiler imports it from here."""
