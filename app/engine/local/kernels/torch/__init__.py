"""The operations in plain torch calls, for any device."""
