"""Turns a small language model into a PARD drafter for one target."""
