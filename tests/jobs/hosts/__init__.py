"""Jobs on several hosts, in containers, and on other platforms."""
