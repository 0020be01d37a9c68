"""A choice's sampling state on the host: penalties and masks. The draw itself is a kernel."""
