"""Holds the state of this process and its groups: joining the job, creating groups, leaving."""
