"""Lets ranks find each other, notices a rank that has left or died, and ends waits for it."""
