"""From a conversation as clients write it to a prompt, by way of the form that the model's template expects."""
