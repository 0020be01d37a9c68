"""Validates and tokenizes requests, and routes the chunks that come back to their readers."""
