from . import live as live
from . import views as views
from .core.faults.plan import Plan as Plan
from .core.faults.plan import PlanError as PlanError
from .core.processes.process import Process as Process
from .core.results import Exploration as Exploration
from .core.results import Run as Run
from .core.trace import Violation as Violation
from .core.world import World as World
from .course.checking import check as check
from .grading.exercises.exercise import Case as Case
from .grading.exercises.exercise import exercise as exercise
from .search.explorer import explore as explore
from .search.explorer import run as run

__version__: str
