"""The config: its keys and defaults, loading and checking. Private."""
