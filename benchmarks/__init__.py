"""Benchmarks. docs/performance.md has the commands; run them on a quiet machine."""
