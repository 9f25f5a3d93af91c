"""Compiling and launching kernels, caches, and torch's private API. Nothing here knows of patterns or attention."""
