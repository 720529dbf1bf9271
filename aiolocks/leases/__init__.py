"""Acquiring, renewing and losing leases. Nothing here knows about job queues."""
