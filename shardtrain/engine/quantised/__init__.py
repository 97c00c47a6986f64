"""Frozen quantised weights, sharded as they are stored.

All parts of a weight are packed into one parameter of bytes, which is planned, gathered and
offloaded like any other. The layer's attribute is the library's own object again, over a `Part`
in place of each tensor. So the library's code runs unchanged, and whatever it keeps is no memory.
"""
