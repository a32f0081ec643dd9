"""Text that is likely to come next. A source says what it expects, and how long its match is."""
