"""A GPU in virtual time, with known ramps."""
