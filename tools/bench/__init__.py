"""The benchmarks. See docs/performance.md."""
