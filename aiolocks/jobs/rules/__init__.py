"""One file for each rule that a decorator can put on a job."""
