def choose(*_):
    return None
