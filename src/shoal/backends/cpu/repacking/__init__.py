"""Rearranges a checkpoint's rows into the panels that `formats` describes."""
