"""The page: one HTML file that shows a capture's findings, timeline, plots and requests."""
