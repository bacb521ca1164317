// Embeds libpython, and names PyCode_Type so that the linker copies it into this program.
#include <Python.h>

int main(int count, char **arguments) {
    PyTypeObject *volatile type = &PyCode_Type;
    return type ? Py_BytesMain(count, arguments) : 1;
}
