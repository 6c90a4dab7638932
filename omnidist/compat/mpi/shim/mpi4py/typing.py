from omnidist.compat.mpi.constants import lacking

raise ImportError(lacking("mpi4py.typing"), name=__name__)
