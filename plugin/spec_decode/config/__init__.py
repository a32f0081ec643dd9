"""Turns a speculative config into a `DraftSpec`. This loads in every process."""
