"""Embedding tables that stay sharded while they are used."""
