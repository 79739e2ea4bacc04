"""Benchmarks. Run them all with `python -m benchmarks`, or name some. Memory figures need Linux."""
