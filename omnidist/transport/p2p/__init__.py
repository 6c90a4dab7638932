"""Moves messages from one rank to another, through shared memory or over ZeroMQ.

The `Router` picks the link to the receiver. There each message waits in a `Mailbox` until it is
read. All ranks in this package are world ranks.
"""
