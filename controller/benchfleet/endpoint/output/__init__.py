"""The figures of a level, and how they are printed, saved and drawn."""
