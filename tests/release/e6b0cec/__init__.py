"""A program written against release e6b0cec. Never edit it: see ../README.md."""
