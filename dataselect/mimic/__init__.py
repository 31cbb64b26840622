"""Grad-Mimic: the mimic score, reweighted training, and votes on what to keep."""
