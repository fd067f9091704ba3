"""SFT, harvest, RL, tests and export, from a config. Start reading at `rl.py`."""
