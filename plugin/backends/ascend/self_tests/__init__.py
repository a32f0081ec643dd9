"""The doctor's checks of the device: each runs the backend's own code, and compares with torch."""
