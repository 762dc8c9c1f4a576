"""Find the way of running a model that is fastest on this machine and still right."""
