def register_platform(): return None
def register(): return None
