from omnidist.compat.mpi.basics import lacking

raise ImportError(lacking(__name__), name=__name__)
