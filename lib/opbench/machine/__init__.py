"""The machine: its description, its cards, its memory and its allocator."""
