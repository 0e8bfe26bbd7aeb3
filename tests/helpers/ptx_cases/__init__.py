"""Cases for each PTX instruction, with models written from NVIDIA's PTX manual."""

import re
from collections import defaultdict

from ptx_cases import bits, comparison, control, conversion, floating, integer, matrix, memory, warp
from ptx_cases.harness import Case

CASES: list[Case] = [
    case
    for family in (integer, bits, floating, comparison, conversion, memory, warp, matrix, control)
    for case in family.cases()
]

BY_OPCODE: dict[str, list[Case]] = defaultdict(list)
for _case in CASES:
    BY_OPCODE[re.split("[., ]", _case.name)[0]].append(_case)
