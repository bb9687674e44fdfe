from browser_fixtures import *  # noqa: F403
from server_fixtures import *  # noqa: F403
