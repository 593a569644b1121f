"""The methods that PMPS is compared with, one per file. docs/baselines.md lists their settings."""
