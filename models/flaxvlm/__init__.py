"""Vision-language models in Flax NNX, loaded from and exported to Hugging Face folders.

The names in `__all__` are public. Everything else, the attributes of what they return included, is private.
"""

from flaxvlm.hf import export, load, load_processor

__all__ = ["export", "load", "load_processor"]
