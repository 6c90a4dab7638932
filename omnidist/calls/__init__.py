"""What every checked call shares: its frame, its signature, mismatch errors and serialisation."""
