"""Shows a sweep's results: the table, the HTML page, `compare` and MLflow."""
