"""samebit in other programs. Each needs that program, as an optional extra."""
