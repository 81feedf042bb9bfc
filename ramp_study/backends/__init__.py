"""Executes schedules on a real or simulated GPU."""
