"""Makes messages and bytes from a source of choices: Hypothesis's, or a seeded generator's."""
