"""What is wrong with a GPU or a job. `detector.py` has the protocol, and `stage.py` the list of detectors.

A backend gives only what it alone can know of, such as `gpu_lost`.
"""
