"""Speed measurements. Each prints ratios taken side by side in one run."""
