"""From a step as plain data to the model and its kernels."""
