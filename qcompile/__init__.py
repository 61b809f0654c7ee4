"""Compiles a quantized neural network into one small, fast shared library."""
