from .challenge import open_challenge as open_challenge
from .charts import Chart as Chart
from .layout import picture as picture
from .layout import side_by_side as side_by_side
from .layout import table as table
from .layout import trimmed as trimmed
from .picker import fault_picker as fault_picker
from .widgets import playground as playground
