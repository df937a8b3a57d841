"""Generated workflows, played against generated events and judged by a model of the rules.

To add a feature: give it a node in `scenarios.py` and `script.py`, or an event in `scenarios.py`
and `playing.py`. Then say in `model.py` what must hold.
"""
