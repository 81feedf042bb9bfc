"""Pure numerics, with no access to files, terminals or GPUs."""
