"""Reads from the script's bytecode how it uses a loader, where the calls alone do not show it."""

import dis
from functools import lru_cache
from types import CodeType, FrameType

Site = tuple[tuple[CodeType, int], ...]  # This is the instruction that each frame of a stack is at, innermost first.

_CONSUMERS = ("list", "tuple", "iter", "enumerate", "zip", "array", "tensor")
_IGNORED = ("EXTENDED_ARG", "PUSH_NULL")


def site_of(frame: FrameType | None) -> Site:
    site = []
    while frame is not None:
        site.append((frame.f_code, frame.f_lasti))
        frame = frame.f_back
    return tuple(site)


def is_in_scripts_loop(site: Site) -> bool:
    """Tell whether the site is inside a loop of the script, and not merely one of a framework that calls the script."""
    is_in_script = False
    for code, offset in site:
        if "-packages" not in code.co_filename:
            is_in_script = is_in_script or "feedline" not in code.co_filename.split("/")[-3:-1]
            jumps = (each for each in dis.get_instructions(code) if "JUMP" in each.opname and each.offset > offset)
            if any(jump.argval <= offset and "NO_INTERRUPT" not in jump.opname for jump in jumps):
                return True
        elif is_in_script:
            break
    return False


@lru_cache(maxsize=64)
def iterates_attribute(code: CodeType, offset: int) -> bool:
    """Tell whether the attribute that is loaded at `offset` goes straight into a `for`, `list(...)` or the like."""
    instructions = [each for each in dis.get_instructions(code) if each.opname not in _IGNORED]
    at = sum(each.offset <= offset for each in instructions) - 1
    if instructions[at].argval != "sampler" or instructions[at + 1].opname in ("LOAD_ATTR", "LOAD_METHOD"):
        return False
    if instructions[at + 1].opname in ("GET_ITER", "LIST_EXTEND"):
        return True
    while at > 1 and instructions[at].opname == "LOAD_ATTR":
        at -= 1
    return instructions[at - 1].opname.startswith("LOAD") and instructions[at - 1].argval in _CONSUMERS
