"""Replies of one text, with tags in it around the thought and the calls."""
