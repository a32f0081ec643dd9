"""Decides what is drafted. It imports neither vLLM nor torch, so a simulator can drive it."""
