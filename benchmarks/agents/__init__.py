"""This benchmark times episodes of several turns. `__main__` has its command."""
