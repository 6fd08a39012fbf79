"""The report's figures, plotted with matplotlib and saved as SVG and PDF."""
