"""Argument parsing for the ramp-study command."""
