from omnidist.compat.mpi.basics import lacking

raise ImportError(lacking("mpi4py.bench"), name=__name__)
