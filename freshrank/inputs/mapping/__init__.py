"""Reads records by a `Mapping`, column by column. Files and topics both come through here."""
