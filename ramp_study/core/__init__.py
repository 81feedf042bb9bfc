"""Plain data and registries that every other package uses."""
