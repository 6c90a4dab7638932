from omnidist.compat.mpi.basics import lacking

raise ImportError(lacking("mpi4py.typing"), name=__name__)
