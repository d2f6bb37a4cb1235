"""dist, cdist and pdist, as one norm over a broadcast difference."""
