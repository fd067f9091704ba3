"""Tables and plots. Private."""
