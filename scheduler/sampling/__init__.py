"""A choice's sampling state on the host: penalties, masks and grammars. The draw itself is a kernel."""
