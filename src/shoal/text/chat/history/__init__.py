"""Turns any history into one that a given chat template renders whole."""
