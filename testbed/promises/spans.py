"""Sets of stretches of time."""

from bisect import bisect_left, bisect_right


class Spans:
    def __init__(self, spans=()):
        self.edges = []  # where each begins and ends, in order
        for began, until in sorted(spans):
            if self.edges and began <= self.edges[-1]:
                self.edges[-1] = max(until, self.edges[-1])
            else:
                self.edges += began, until

    def __iter__(self):
        return zip(self.edges[::2], self.edges[1::2], strict=True)

    def __contains__(self, moment):
        return bisect_right(self.edges, moment) % 2 == 1

    def __or__(self, other):
        return Spans([*self, *other])

    def touch(self, began, until):
        return began in self or bisect_left(self.edges, began) < bisect_right(self.edges, until)

    def length(self, began, until):
        """Of the part of them between those times."""
        return sum(max(min(last, until) - max(first, began), 0) for first, last in self)

    def gaps(self, began, until):
        for first, last in self:
            if began < first < until:
                yield began, first
            if first < until:
                began = max(began, last)
        if began < until:
            yield began, until
