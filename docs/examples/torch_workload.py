"""PyTorch functions as a plan's workloads: ramp-study run --plan docs/examples/torch_plan.toml"""

import torch

# Allocated once, at import. Random data draws far more power than zeros.
left, right, product = torch.randn(3, 7168, 7168, dtype=torch.half, device="cuda")
activations = torch.randn(1 << 22, device="cuda")


def multiply():
    """About 1 ms on an H100, at its power cap."""
    torch.mm(left, right, out=product)


def activate():
    """About 10 µs, at low power."""
    activations.sin_()
