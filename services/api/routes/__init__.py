"""The routes. Those that read files or the database are plain functions, which FastAPI runs in threads."""
