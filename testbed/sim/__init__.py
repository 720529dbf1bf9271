"""The deterministic simulator. docs/simulator.md says how to run it and how to extend it."""
