"""Executors: their registry, and the order in which they are tried."""
