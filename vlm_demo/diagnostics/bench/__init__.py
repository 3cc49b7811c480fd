"""Times the fast engine beside its peers and the hardware, each in a process of its own."""
