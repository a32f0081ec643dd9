"""Runs what triton-ascend lowers a kernel to, on CPU tensors, and checks every access.

That compiler keeps a mask only where it can turn it into a range. Any other masked load reads
every lane, and a masked store rewrites them all, so Triton's own interpreter proves too little.
"""
