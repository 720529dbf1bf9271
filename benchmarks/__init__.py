"""aiolocks beside its peers. Run it with `make bench`, or `make bench ONLY=name`."""
