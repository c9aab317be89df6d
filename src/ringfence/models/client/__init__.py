"""The one HTTP client. It is not public.

A turn goes down through these: `transport` (a model), `attempts` (its retries and their charge),
`admission` with `pace` (when each may start), `exchange` (one request), `pool` and `waiting`.
"""
