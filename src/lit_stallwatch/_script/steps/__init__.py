"""Finds a script's steps. `adapters` gives each Trainer our callback, and a plain loop its `hooks`, which tell
`step_finder` what the script does. `counter` stops the script after its last step.
"""
