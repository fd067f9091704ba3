"""Code-CoT: its prompt, its traces and the paper's reward."""
