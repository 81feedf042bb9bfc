"""Turns runs and logs into GpuResults, and compares them."""
