"""The experiments: their schedules, and the metrics computed from their trials."""
