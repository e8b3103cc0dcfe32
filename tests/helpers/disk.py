import resource
from contextlib import contextmanager


@contextmanager
def full_disk(applies=True):
    """The system itself refuses to write past the first bytes of any file."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (200, limits[1]) if applies else limits)
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
