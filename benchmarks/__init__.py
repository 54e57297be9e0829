"""bide's benchmarks. `python -m benchmarks --help` lists them, and docs/performance.md has the figures."""
