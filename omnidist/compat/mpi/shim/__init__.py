"""The folder that `launcher/mpirun.py` puts first on its ranks' PYTHONPATH and PATH."""
