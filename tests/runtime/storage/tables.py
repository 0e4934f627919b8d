from moose_runtime.storage.tables.files import read_tables


def read_table(path):
    """Read a whole file as one piece."""
    [table] = read_tables(path, None)
    return table
