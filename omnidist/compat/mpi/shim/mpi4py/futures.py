from omnidist.compat.mpi.basics import lacking

raise ImportError(lacking("mpi4py.futures"), name=__name__)
