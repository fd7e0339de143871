"""What every package stands on: errors, settings, the operating system and files."""
