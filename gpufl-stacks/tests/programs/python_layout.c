// Prints the offsets that an interpreter's own headers give, under the names of Layout's fields.
#define Py_BUILD_CORE 1
#include <Python.h>
#include <frameobject.h>
#include <internal/pycore_interp.h>
#include <internal/pycore_runtime.h>
#if PY_MINOR_VERSION >= 14
#include <internal/pycore_interpframe.h>
#elif PY_MINOR_VERSION >= 11
#include <internal/pycore_frame.h>
#endif
#include <stddef.h>
#include <stdio.h>

#define VALUE(name, value) printf(#name " %zu\n", (size_t)(value))
#define FIELD(name, type, member) VALUE(name, offsetof(type, member))

int main(void) {
    VALUE(micro, PY_MICRO_VERSION);
    FIELD(runtime_interpreters, _PyRuntimeState, interpreters.head);
    FIELD(interpreter_next, PyInterpreterState, next);
    FIELD(thread_next, PyThreadState, next);
    FIELD(thread_id, PyThreadState, thread_id);
    FIELD(code_file, PyCodeObject, co_filename);
    FIELD(code_lines, PyCodeObject, co_linetable);
    FIELD(code_first_line, PyCodeObject, co_firstlineno);
    FIELD(string_length, PyASCIIObject, length);
    FIELD(string_state, PyASCIIObject, state);
    VALUE(string_ascii_data, sizeof(PyASCIIObject));
    VALUE(string_compact_data, sizeof(PyCompactUnicodeObject));
    FIELD(bytes_length, PyVarObject, ob_size);
    FIELD(bytes_data, PyBytesObject, ob_sval);
    FIELD(object_type, PyObject, ob_type);

    PyASCIIObject string = {.state = {.kind = 7, .compact = 1, .ascii = 1}};
    unsigned bits;
    memcpy(&bits, &string.state, sizeof bits);
    int shift = __builtin_ctz(bits) - 2;
    VALUE(string_state_shift, shift);
    VALUE(string_bits, bits >> shift);

#if defined(Py_GIL_DISABLED) && PY_MINOR_VERSION >= 14
    FIELD(frame_tlbc_index, _PyInterpreterFrame, tlbc_index);
    FIELD(tlbc_entries, _PyCodeArray, entries);
    VALUE(tlbc_before, offsetof(PyCodeObject, co_code_adaptive) - offsetof(PyCodeObject, co_tlbc));
#endif

#if PY_MINOR_VERSION == 10
    FIELD(interpreter_threads, PyInterpreterState, tstate_head);
    FIELD(thread_frame, PyThreadState, frame);
    FIELD(cframe_previous, CFrame, previous);
    FIELD(frame_previous, PyFrameObject, f_back);
    FIELD(frame_code, PyFrameObject, f_code);
    FIELD(frame_instruction, PyFrameObject, f_lasti);
    FIELD(frame_locals, PyFrameObject, f_localsplus);
    FIELD(code_name, PyCodeObject, co_name);
#else
    FIELD(interpreter_threads, PyInterpreterState, threads.head);
    FIELD(frame_previous, _PyInterpreterFrame, previous);
    FIELD(frame_locals, _PyInterpreterFrame, localsplus);
    FIELD(code_name, PyCodeObject, co_qualname);
    FIELD(code_instructions, PyCodeObject, co_code_adaptive);
#endif

#if PY_MINOR_VERSION <= 12
    FIELD(thread_cframe, PyThreadState, cframe);
#else
    FIELD(thread_frame, PyThreadState, current_frame);
    FIELD(frame_code, _PyInterpreterFrame, f_executable);
    FIELD(frame_instruction, _PyInterpreterFrame, instr_ptr);
#endif

#if PY_MINOR_VERSION == 11 || PY_MINOR_VERSION == 12
    FIELD(cframe_frame, _PyCFrame, current_frame);
    FIELD(cframe_previous, _PyCFrame, previous);
    FIELD(frame_code, _PyInterpreterFrame, f_code);
    FIELD(frame_instruction, _PyInterpreterFrame, prev_instr);
#endif

#if PY_MINOR_VERSION == 11
    FIELD(frame_marker, _PyInterpreterFrame, is_entry);
#elif PY_MINOR_VERSION >= 12
    FIELD(frame_marker, _PyInterpreterFrame, owner);
    FIELD(code_version, PyCodeObject, co_version);
#endif

#if PY_MINOR_VERSION >= 14
    VALUE(entry_marker, FRAME_OWNED_BY_INTERPRETER);
#elif PY_MINOR_VERSION >= 12
    VALUE(entry_marker, FRAME_OWNED_BY_CSTACK);
#endif
    return 0;
}
