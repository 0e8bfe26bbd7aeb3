"""The code that the bundled notebooks call."""
