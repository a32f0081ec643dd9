"""The Ascend backend, for Atlas A2 and A3.

"Docs" in this package are the torch_npu API reference (Ascend/op-plugin, docs/zh/custom_APIs).
"""
