"""Real servers and workers on loopback, for tests, the demo, chaos runs and the benchmark."""
