"""The run directory: its files, its lock, its format and the migration of earlier formats."""

from .directory import open_run

__all__ = ["open_run"]
