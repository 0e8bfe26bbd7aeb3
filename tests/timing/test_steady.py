import mmap

import pytest

from opbench.timing import steady
from opbench.timing.rig import Rig

PAGES = 32 << 20


class Grows:
    """Takes 4 s a call while it touches new memory, and then 1 s."""

    shortest_sample = 0.0

    def __init__(self, times, keeps=True):
        self.times, self.keeps, self.kept, self.calls = times, keeps, [], 0

    def measure(self, calls):
        self.calls += 1
        if self.calls > self.times:
            return 1.0
        memory = mmap.mmap(-1, PAGES)
        memory[:: mmap.PAGESIZE] = bytes(PAGES // mmap.PAGESIZE)
        self.kept += [memory] if self.keeps else []
        return 4.0


def test_samples_begin_when_the_heap_has_stopped_growing():
    samples, _ = Rig("cpu", "warm").sample({"f": Grows(4)}, 1e-9, "f", 0)
    assert set(samples.seconds["f"]) == {1.0}


@pytest.mark.parametrize(("keeps", "calls"), [(True, 1 + steady.MOST_RETAKES), (False, 1)])
def test_page_faults_that_every_call_pays_are_counted(keeps, calls):
    source = Grows(100, keeps)
    assert steady.settled({"f": source})["f"].measure(1) == 4.0
    assert source.calls == calls
