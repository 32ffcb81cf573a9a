"""Discriminators, ICR and CCR."""
