"""ARQ and Taskiq. Each only translates its framework, and neither imports the other."""
