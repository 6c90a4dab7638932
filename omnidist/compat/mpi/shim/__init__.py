"""`launcher/mpirun.py` puts this folder first on its ranks' PYTHONPATH and PATH."""
