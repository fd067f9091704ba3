"""Benchmarks. docs/results.md gives their method and results."""
