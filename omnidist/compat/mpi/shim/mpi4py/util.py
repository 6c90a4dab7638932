from omnidist.compat.mpi.constants import lacking

raise ImportError(lacking("mpi4py.util"), name=__name__)
