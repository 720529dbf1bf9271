"""Real servers and workers on loopback, for the tests, the demo, the chaos run and the benchmark."""
