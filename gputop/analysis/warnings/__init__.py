"""What is wrong with a GPU. Rules that need one reading only are in `rules.py`; those with a memory have a module.

A backend gives the warnings that only it can know of, such as `gpu_lost`.
"""
