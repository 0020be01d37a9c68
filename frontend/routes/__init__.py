"""One file per dialect, and those for the routes that generate nothing."""
