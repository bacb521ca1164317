// Stands in for a libpython that was built from these headers: it has what detection reads.
#define Py_BUILD_CORE 1
#define _PyRuntime declared_runtime
#include <Python.h>
#include <internal/pycore_debug_offsets.h>
#include <internal/pycore_interp.h>
#include <internal/pycore_interpframe.h>
#include <internal/pycore_runtime.h>
#undef _PyRuntime

const unsigned long Py_Version = PY_VERSION_HEX;
PyTypeObject PyCode_Type;
__attribute__((visibility("default"))) _Py_DebugOffsets _PyRuntime = _Py_DebugOffsets_INIT(_Py_Debug_Cookie);

const char *Py_GetVersion(void) { return PY_VERSION; }
