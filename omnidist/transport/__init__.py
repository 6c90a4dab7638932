"""Moves bytes between ranks: `collective` within a whole group, and `p2p` from one rank to one."""
