"""The hardware tests and their pytest hooks."""
