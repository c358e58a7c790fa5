"""What workloads measure with: clocks, memory readings, daemons and a proxy."""
