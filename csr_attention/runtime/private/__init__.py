"""Every use of torch's private API, so that a new release of torch is checked in one place."""

from .containers import *  # noqa: F403
from .cuda import *  # noqa: F403
from .modes import *  # noqa: F403
from .objects import *  # noqa: F403
from .transforms import *  # noqa: F403
