"""Rewrites of the graph, one to a module. `pipeline` puts the target-independent ones in order."""
