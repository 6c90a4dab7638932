"""Other libraries' names for what omnidist does: `spinup`, `ddp`, `lightning` and `sb3`."""
