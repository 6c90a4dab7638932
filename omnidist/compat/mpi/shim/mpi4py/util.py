from omnidist.compat.mpi.basics import lacking

raise ImportError(lacking("mpi4py.util"), name=__name__)
