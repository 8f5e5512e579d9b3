"""What a caller is about to do with the result of its call, read from its bytecode. Where unsure, the answer is no."""

from __future__ import annotations

import itertools
import opcode
from types import FrameType


def _next_instructions(caller: FrameType, count: int) -> list[str]:
    names = (opcode.opname[code] for code in caller.f_code.co_code[caller.f_lasti + 2 :: 2])
    return list(itertools.islice((name for name in names if name != "CACHE"), count))


def drops_result(caller: FrameType) -> bool:
    """Whether the call is a statement by itself."""
    return _next_instructions(caller, 1) == ["POP_TOP"]


def enters_result(caller: FrameType) -> bool:
    """Whether the call is the subject of a `with` statement."""
    following = _next_instructions(caller, 2)
    return following[:1] == ["BEFORE_WITH"] or following == ["COPY", "LOAD_SPECIAL"]  # the latter from Python 3.14
