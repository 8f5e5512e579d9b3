"""The parts of fault_rounds.py."""
