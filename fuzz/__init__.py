"""Differential properties and coverage-guided targets for the parsers. See docs/fuzzing.md."""
