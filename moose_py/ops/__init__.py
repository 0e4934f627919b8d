"""The public ops. Importing this package fills the op table."""

from moose_py.ops.arithmetic import *  # noqa: F403
from moose_py.ops.functions import *  # noqa: F403
from moose_py.ops.linear import *  # noqa: F403
from moose_py.ops.logic import *  # noqa: F403
from moose_py.ops.reductions import *  # noqa: F403
from moose_py.ops.shapes import *  # noqa: F403
