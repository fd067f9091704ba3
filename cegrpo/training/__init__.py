"""Packing, losses, the step and checkpoints."""
