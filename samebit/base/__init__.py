"""The bottom layer: errors, and the few types and helpers that every other folder may use."""
