"""What every op is built on: the Function base, the router, plans and their replay, and the compilers' adapters."""
