"""From a public function to a plan: the base of the Functions, the router, and the private torch API."""
