"""Slurm's lists of hosts, such as `n[009-011],m5`."""

import math
import re

from shoal.cluster.spec import MAX_TASKS, quote

_PATTERN = r"(?:[\w.-]++|\[[^\[\]]*+\])++"
_RANGE = re.compile(r"\s*([0-9]{1,18})(?:\s*-\s*([0-9]{1,18}))?\s*")
_BRACKETS = re.compile(r"\[([^\]]*)\]")


def first_host_and_count(hosts: str) -> tuple[str, int]:
    """The first host of a list, and how many there are. Ranges are counted, and never expanded."""
    if not re.fullmatch(rf"[\s,]*+(?:{_PATTERN}[\s,]*+)++", hosts, re.ASCII):
        raise ValueError(f"{quote(hosts)} is not a list of hosts, such as 'n[009-011],m5'.")
    first, count = "", 0
    for match in re.finditer(_PATTERN, hosts):
        sizes = [_count(ranges) for ranges in _BRACKETS.findall(match[0])]
        count += MAX_TASKS + 1 if sum(map(math.log, sizes)) > math.log(2 * MAX_TASKS) else math.prod(sizes)
        if count > MAX_TASKS:
            raise ValueError(f"{quote(hosts)} has more hosts than the limit of {MAX_TASKS:,}.")
        first = first or _BRACKETS.sub(lambda ranges: re.split("[,-]", ranges[1])[0].strip(), match[0])
    return first, count


def _count(ranges: str) -> int:
    count = 0
    for text in ranges.split(",", MAX_TASKS + 1)[: MAX_TASKS + 1]:
        match = _RANGE.fullmatch(text)
        if match is None or (size := int(match[2] or match[1]) - int(match[1]) + 1) < 1:
            raise ValueError(f"{quote(text)} is not a number or a rising range, such as '009-011'.")
        count += size
    return count
