"""The markup in a chat reply: thoughts and tool calls. How a model writes it, how to force it and how to read it."""
