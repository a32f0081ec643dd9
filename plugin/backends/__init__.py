"""The device layers, and the choice between them."""
