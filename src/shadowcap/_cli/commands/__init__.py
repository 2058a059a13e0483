"""One module per command. Each defines a click command with the same name as the module.

`shadowcap --help` imports all of them, so slow imports are inside the command functions.
"""
