"""A small world of generated geometry, and a tiny Qwen3-VL that has learnt to read it. Private."""

from pathlib import Path

BASE_MODEL = Path(__file__).with_name("base")
MODELS = {"playground": BASE_MODEL, "playground:small": Path(__file__).with_name("small_model")}  # By `model.source`.
INSTRUCTION = "Use Code-CoT."  # A model this small learns the protocol from examples, not from a description.
