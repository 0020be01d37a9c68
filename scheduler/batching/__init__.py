"""What runs in each step: sequences, their order, their pages, and the steps in flight."""
