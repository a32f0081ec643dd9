"""What runs in the engine's process: the scheduler, and the planner that it consults."""
