"""Starting a job, with omnidist's launcher or another."""
