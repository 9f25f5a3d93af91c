"""Measures of time, memory and error, for `python -m csr_attention` and the benchmark."""
