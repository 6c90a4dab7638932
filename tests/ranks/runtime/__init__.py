"""Groups, and the device that a rank uses."""
