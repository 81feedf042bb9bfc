"""Profiles the user's own functions: explain, measure and keep_warm."""
