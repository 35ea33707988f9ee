"""Work around features of Windows that Wine 8 lacks. `.ci/windows` installs this module."""

import _socket
import _winapi


def copy_file(source, destination, flags):
    """Copy `source` to `destination` in C, as `CopyFile2` does. `flags` is ignored."""
    import ctypes

    if not ctypes.windll.kernel32.CopyFileW(source, destination, False):
        raise ctypes.WinError()


_winapi.CopyFile2 = copy_file

# Wine rejects these options, so redis-py, which sets them if they exist, could never connect.
del _socket.TCP_KEEPIDLE, _socket.TCP_KEEPINTVL, _socket.TCP_KEEPCNT
