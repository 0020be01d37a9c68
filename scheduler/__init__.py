"""Decides what runs in each step, owns the KV pages and the prefix cache, and runs the model."""
