"""The algorithms. Each takes a step's context and its plan, and returns `Drafts`."""
