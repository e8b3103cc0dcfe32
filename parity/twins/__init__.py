"""The project's own twins: one module for each component, which `gradtwin run` finds by name."""
