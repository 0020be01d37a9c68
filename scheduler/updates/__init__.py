"""New weights on their way in. They wait in host memory, checked, while the old ones serve."""
