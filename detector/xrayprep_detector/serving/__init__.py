"""`serve`: a station that answers over HTTP."""
