"""Where to fork, and what weight each token gets. Private."""
