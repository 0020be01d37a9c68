"""Replies in harmony: a series of messages, each in a channel."""
