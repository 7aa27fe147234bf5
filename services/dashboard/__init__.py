"""The dashboard, and the report that shares its charts."""
