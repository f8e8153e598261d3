"""One model over several machines, on Ray.

Imports point from `control` to `data` to the modules here. Ray reads its settings when it is imported, so a module
that imports it must be loaded only after `ray_process.configure`.
"""
