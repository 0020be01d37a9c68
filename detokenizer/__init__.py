"""Turns tokens into text, matches stop strings and cuts each choice into chunks."""
