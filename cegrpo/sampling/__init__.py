"""The branch sampler. Private."""
