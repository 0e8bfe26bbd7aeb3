"""Frames in, figures out. No pyplot: nothing here touches global state."""
