"""What a server is started with: its settings, limits and keys, and the model's files."""
