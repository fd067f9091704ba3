"""Benchmarks. docs/speed.md gives their method and results."""
