"""The `staged` engine: SDDMM, softmax and SpMM in turn, each of which is also a public operator."""
