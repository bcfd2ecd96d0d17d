"""Numba and Triton kernels for the steps where torch's own are slow.

Each has a plain torch form beside its caller, which other devices and traced graphs use, and
which the tests hold it to.
"""
