"""The rules for jobs, written once, with no framework in sight."""
