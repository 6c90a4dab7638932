from omnidist.compat.mpi.constants import lacking

raise ImportError(lacking("mpi4py.bench"), name=__name__)
