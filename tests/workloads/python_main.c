/* A Python whose interpreter is in libpython, as pyenv and python.org's images build it. */
int Py_BytesMain(int argc, char **argv);

int main(int argc, char **argv) { return Py_BytesMain(argc, argv); }
