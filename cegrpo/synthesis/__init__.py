"""Writes SFT traces, with teachers or from annotations."""
