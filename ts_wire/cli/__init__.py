"""The `ts-wire` command. Its flags and JSON output are public; these modules are not."""
