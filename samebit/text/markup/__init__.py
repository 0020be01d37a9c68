"""How models write thoughts and tool calls."""
