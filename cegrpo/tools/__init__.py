"""What comes before a run, and the sweep that starts many."""
