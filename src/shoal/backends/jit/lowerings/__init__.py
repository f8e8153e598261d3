"""The SIMD layer for particular instruction sets, one module for each architecture."""
