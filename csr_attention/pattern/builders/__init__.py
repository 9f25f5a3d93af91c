"""The builders that `csr_attention.patterns` offers."""
