"""One module for each family of types. `registry` collects their plans and builders.

A plan pairs a tag with a function that splits a value into parts. A builder rebuilds the value from them.
"""
