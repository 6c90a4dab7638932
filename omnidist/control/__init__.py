"""How ranks find each other, notice that one has left or died, and decide when a wait must end."""
