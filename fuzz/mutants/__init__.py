"""Measures how many small bugs the tests would catch: python -m fuzz.mutants

mutmut makes the mutants (`making`), but its own runner would try every one of them. `trying` runs
a sample cheaply: pytest collects the tests once, and each try is a fork of that process in which
one function has been replaced.
"""
