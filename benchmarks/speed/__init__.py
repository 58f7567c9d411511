"""Speed and memory benchmarks. Each row compares the package with a reference that is timed in the same run."""
