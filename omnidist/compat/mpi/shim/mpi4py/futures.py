from omnidist.compat.mpi.constants import lacking

raise ImportError(lacking("mpi4py.futures"), name=__name__)
