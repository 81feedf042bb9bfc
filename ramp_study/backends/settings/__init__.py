"""Changes persistence mode and clock pins, and always restores them."""
