"""Numba, Triton and oneDNN kernels."""
