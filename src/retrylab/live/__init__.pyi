from .runner import run as run
from .serialization import LiveError as LiveError
from .world import World as World
