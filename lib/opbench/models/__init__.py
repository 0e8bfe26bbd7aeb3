"""Whole models: swap ops in, capture their calls, fuse graphs, and bisect a wrong output."""
