"""Readers for the clock logs of other tools."""
