def get_cann_version(module="CANN"):
    return "9.2.1"
