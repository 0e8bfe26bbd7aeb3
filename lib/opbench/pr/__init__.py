"""`opbench pr`: the base revision against the working tree, into a run folder.

`launch` and `git` import nothing heavy: they run in the process that holds the GitHub token.
"""
