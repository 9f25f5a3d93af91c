"""The CUDA backend: cuSPARSE, our own kernels, and the means to compile and launch them. CuPy loads on first use.

Only `stages` and the two modules behind it know of patterns; the rest work on bare tensors, and `pattern` uses them.
"""
