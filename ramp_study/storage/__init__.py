"""Run and recording directories, and output files."""
