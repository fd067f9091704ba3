"""Packing, losses, the step, the loops and checkpoints. Private."""
