"""Results as text, Markdown, HTML, JSON and exports."""
