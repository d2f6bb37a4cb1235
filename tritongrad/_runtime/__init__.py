"""What every op stands on: the routing gate, kernel launch, and the private torch API."""
