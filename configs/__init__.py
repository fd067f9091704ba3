"""The presets, installed as cegrpo.presets and loaded by name. Private."""
