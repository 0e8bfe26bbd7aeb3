"""The files and packages that code really loaded, which resuming and tuning both go by. Needs no torch.

`hooks` watches a process, `record` keeps what it saw, and `changes` holds that against what is there now.
"""

from opbench.sources.record import note, on_behalf_of

__all__ = ["note", "on_behalf_of"]
