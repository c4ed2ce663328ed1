"""The tuned CPU kernels, compiled by numba for the host.

Every sum is added up in an order that depends only on the element being computed: never on the other rows,
on where a chunk ends, or on which thread does the work. That is what makes answers bit-identical under load.
"""
