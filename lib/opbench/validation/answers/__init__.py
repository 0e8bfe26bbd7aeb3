"""Ops with more than one right answer: ties in a selection, and random numbers."""
