"""Recognises arrays whose rows are weighted copies of the rows of a smaller or a stored one.

The rows of a lookup are such an array until they are pooled, and so is their gradient.

stages    operations that only move, scale or zero rows     origins   where the copies are made
chains    an origin and its stages                          pools     chains that end in a sum

Only arrays whose rows lie along one axis, the width, are followed.
"""
