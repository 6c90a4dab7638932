import runpy

runpy.run_module("mpi4py.run", run_name="__main__")
