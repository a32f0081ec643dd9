"""Speculative decoding, in three parts: `config`, `scheduling` and `worker`.

Nothing here asks which device it is on. A backend describes its device by `DeviceTraits`.
"""
