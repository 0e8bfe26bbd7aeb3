"""A module against a module. The weights are the op's first argument, and are judged like any other."""
