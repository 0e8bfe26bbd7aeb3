"""Whole models: fusing their graphs into ops, and finding the substitution that broke one."""
