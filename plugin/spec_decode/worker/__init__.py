"""What runs in each worker: it makes the drafts that the plan asks for, and verifies them."""
