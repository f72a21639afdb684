"""Works out which instructions a call must run to give some of the outputs."""

from collections import defaultdict
from collections.abc import Collection

from bbrt.program import Program


def select(program: Program, names: Collection[str]) -> bytes | None:
    """A flag for each instruction and then for each output, set if it is needed; or None if all of them are."""
    count = len(program.sources) + len(program.outputs)
    wanted = [number for number, port in enumerate(program.outputs, len(program.sources)) if port.name in names]
    if program.needs is None or len(wanted) == len(program.outputs):
        return None
    needs = defaultdict(list)
    for user, used in program.needs.tolist():
        needs[user].append(used)
    waiting = [*wanted, count]
    needed = set(waiting)
    while waiting:
        for used in needs[waiting.pop()]:
            if used not in needed:
                needed.add(used)
                waiting.append(used)
    return bytes(number in needed for number in range(count))
