"""What runs on each device.

`cpu` and `cuda.stages` both offer `sddmm`, `spmm`, `softmax` and `softmax_backward` on contiguous tensors. The two
products write into their first argument.
"""
