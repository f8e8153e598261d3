"""Runs models across several machines, with Ray.

Imports point from `control` to `data` to `status`. Ray reads its settings when it is imported, so a module that imports
it must be loaded only after `ray_process.configure`.
"""
