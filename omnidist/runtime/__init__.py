"""This process and its groups: joining the job, creating groups, and leaving."""
