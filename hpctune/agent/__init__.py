"""One per node and run. It owns the meters and the knobs, so energy counts once and ranks do not fight."""
