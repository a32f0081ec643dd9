"""What the CPU and Ascend backends share."""
