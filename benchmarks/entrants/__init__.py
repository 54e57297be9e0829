"""The engines in the race. Each module has `serve(address, mode)` and `connect(address, mode)`.

`serve` runs the worker for ever. `connect` returns an async function from a prompt to its answer.
"""
