"""A convolution dispatcher that runs the model's pick and survives a hung kernel."""

from heurcache.dispatch.call import NoKernel
from heurcache.dispatch.dispatcher import Dispatcher
from heurcache.dispatch.kernel import Kernel
from heurcache.dispatch.profile import Profile
from heurcache.dispatch.quarantine_file import QuarantineEntry
from heurcache.dispatch.run import Deadlines

__all__ = ["Deadlines", "Dispatcher", "Kernel", "NoKernel", "Profile", "QuarantineEntry"]
