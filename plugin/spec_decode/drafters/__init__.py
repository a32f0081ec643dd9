"""The algorithms: each takes a step's context and a K, and returns drafts.

Every process imports these to read their needs, so they import vLLM's worker code only when built.
"""
