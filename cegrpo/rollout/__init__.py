"""From problems to scored groups of responses."""
