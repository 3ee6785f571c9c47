"""The schema of all settings. Flags, TOML keys and Python keywords come from it."""
