"""Finds out which launcher started this process, and as which rank."""

# Old pickles of `SimpleCluster` look for the class under this name.
from omnidist.cluster.placement import Placement as Placement
