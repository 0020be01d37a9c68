"""The request fields and reply parts that several routes share."""
