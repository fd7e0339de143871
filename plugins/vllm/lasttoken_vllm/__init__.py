"""Runs inside vLLM, and hands lasttoken the hidden states of the pass that generates.

A row runs one step past its last token, so that this token is fed and has a state. `worker` reads the states and finds
where a row ends, `scheduler` ends it there, and `endpoint` streams it.
"""

__version__ = "0.1.0"

PROTOCOL = 2  # of the routes; lasttoken refuses any other
NAME = "lasttoken"  # of the entry point, and of our key in vLLM's free-form dictionaries
ROUTES = "/v1/lasttoken"  # under /v1, where vLLM's API key guards them
