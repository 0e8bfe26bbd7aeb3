"""The table of vendor kernels that `opbench status` prints."""

from collections.abc import Sequence

from opbench.cli.terminal import print_table
from opbench.targets.vendor_kernels import vendor_status


def print_vendor_kernels(files: Sequence[str]) -> None:
    frame = vendor_status(*files)
    if not frame["found"].any():
        frame = frame.drop(columns="found")
    print()
    print_table(frame.assign(available=frame["available"].map({True: "yes", False: "no"})))
