"""Speculation on vllm-ascend, Huawei's plugin, which keeps the device, the models and the kernels.

"The vendor" in this package is that plugin. `tools/contract` declares each of its names in use.
"""
