"""Policy schema, loading and resolution."""
