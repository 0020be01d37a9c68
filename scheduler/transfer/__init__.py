"""What a replica fetches from another, and gives to another: cached prefixes, weights and adapters."""
