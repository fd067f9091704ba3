"""Comparisons of runs, and the paper's studies."""
