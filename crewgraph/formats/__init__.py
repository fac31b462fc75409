"""Reading the files that people bring: YAML, tables and documents."""
