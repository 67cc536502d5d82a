"""From unit rows to proposed classes. It knows no model and no file."""
