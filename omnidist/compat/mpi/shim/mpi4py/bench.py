from omnidist.compat.mpi.constants import unsupported_message

raise ImportError(unsupported_message("mpi4py.bench"), name=__name__)
