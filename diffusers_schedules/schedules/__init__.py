"""Curves, processes and predictions: everything as a function of log-SNR."""
