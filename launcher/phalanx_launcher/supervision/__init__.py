"""Starting, placing, restarting and stopping the router and the models' worker processes."""
