"""Runs a draft model that has a KV cache: its inputs, attention, graphs and recurrent states."""
