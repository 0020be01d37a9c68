"""Finds, in Triton's IR for Hopper, a use of an accumulator that an asynchronous multiplication may still write."""

import re

VALUE = r"%[\w.$-]+(?:#\d+)?"


def reads_too_early(ir):
    """The lines that do."""
    lines = [line.partition(" loc(")[0] for line in ir.splitlines()]
    return sorted(set(follow(lines, pending=[])))


def follow(lines, pending):
    """`pending` has, for each multiplication that nothing has waited for, the names that its accumulator goes by."""
    number = 0
    while number < len(lines):
        line, number = lines[number], number + 1
        name, operation, rest = re.match(r"\s*(?:(%[\w.$-]+)(?::\d+)? = )?\"?([\w.]*)(.*)", line).groups()
        operands = re.findall(VALUE, rest)
        if operation == "scf.for":
            closing = line[: len(line) - len(line.lstrip())] + "}"
            end = next(later for later in range(number, len(lines)) if lines[later].startswith(closing))
            body, number = lines[number:end], end + 1
            carried, yielded = re.findall(rf"({VALUE}) = {VALUE}[,)]", rest), re.findall(VALUE, body[-1])
            for _ in range(2):  # what one turn leaves pending, the next may read
                yield from follow(body, pending)
                rename(pending, yielded, carried + results(name, len(carried)), times=2)
        elif operation == "ttng.warp_group_dot":
            pending += [{name}] if "isAsync = true" in rest else []
        elif operation == "ttng.warp_group_dot_wait":
            del pending[: max(0, len(pending) - int(re.search(r"pendings = (\d+)", rest)[1]))]
            rename(pending, operands, results(name, len(operands)))
        elif operation != "scf.yield" and any(names & set(operands) for names in pending):
            yield line.strip()


def results(name, count):
    return [name] if count == 1 else [f"{name}#{number}" for number in range(count)]


def rename(pending, values, aliases, times=1):
    for value, alias in zip(values * times, aliases, strict=False):
        for names in pending:
            if value in names:
                names.add(alias)
