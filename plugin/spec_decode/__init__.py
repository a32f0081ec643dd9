"""Speculative decoding. Nothing here asks which device it is on."""
