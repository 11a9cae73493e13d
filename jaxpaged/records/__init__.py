"""Files of records, as JSON, JSON Lines or tables: reading them, and writing them safely."""
