"""`samebit verify`: rescoring as an audit of saved rollouts."""
