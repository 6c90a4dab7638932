"""Moves messages from one rank to another, through shared memory or over ZeroMQ.

The `Router` picks the link to the receiver. There a `Matcher` gives each message to a receive, or
keeps it until one is posted. All ranks in this package are world ranks.
"""
