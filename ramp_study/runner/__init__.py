"""Carries out a run or a recording."""
