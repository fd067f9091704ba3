"""Compares finished runs and evaluations. It loads no model. Private."""
