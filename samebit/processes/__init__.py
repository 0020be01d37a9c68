"""Child processes on one host: starting them, watching them, their sockets and their log."""
