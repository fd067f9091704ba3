"""What a run trains for: events, grading, the reward and its sandbox. No JAX."""
