"""Warm-up traces from Geometry3K's annotations."""
