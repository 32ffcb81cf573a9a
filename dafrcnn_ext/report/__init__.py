"""Figures, tables and the HTML page."""

from .figures import save_figure
from .run_report import write_report
from .sheet import draw_dataset_sheet
from .spectra import draw_fsdr_sheet, plot_spectrum

__all__ = ["draw_dataset_sheet", "draw_fsdr_sheet", "plot_spectrum", "save_figure", "write_report"]
