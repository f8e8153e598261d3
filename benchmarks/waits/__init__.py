"""The smaller things that people wait for, each through every interface that offers it, and beside a peer."""
