"""Tables, plots and HTML pages. Private."""
