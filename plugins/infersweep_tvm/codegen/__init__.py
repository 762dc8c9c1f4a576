"""Compiles the chosen kernels into a library and a file of weights."""
