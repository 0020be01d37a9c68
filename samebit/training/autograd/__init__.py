"""The kernel interface with autograd: each forward pass is the serving kernel's, and each backward pass is torch's."""
