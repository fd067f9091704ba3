"""Plans a run for a TPU slice that is not there: whether it fits, and how long it takes. Private."""
