"""A trainer publishes its table in int8, and a server that has only NumPy keeps a copy up to date.

    python -m examples.serving.trainer FOLDER
    python -m examples.serving.server FOLDER

`exports.py` has the files that pass between the two.
"""
