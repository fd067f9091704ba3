"""Tests, benchmarks and judges, and the paper's measurements. Private."""
