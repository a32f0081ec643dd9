"""Quantized weights on the CPU and Ascend.

vLLM's hook for a platform's kernels reaches neither experts nor activation order, and its other
methods call CUDA. So a model is built as if unquantized, with no memory for its matrices. vLLM's
loader then says which part of each stored matrix goes where, and the backend takes that part.
"""
