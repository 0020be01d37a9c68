"""Integer arithmetic that Python has no operator for."""


def ceil_div(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)
