"""Recipes: schema, loading, migration and the template that `init` writes."""
