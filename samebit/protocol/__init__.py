"""The messages that the processes send each other."""
