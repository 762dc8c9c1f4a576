"""report.html: one file that shows a verdict, and why."""
