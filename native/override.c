/* A signal handler can raise on entry to any Python function, so an __exit__ in Python may never run. */
#include <Python.h>

#include "override.h"

typedef struct {
    PyObject_HEAD
    PyObject *variable, *value;
    PyObject *token; /* NULL outside the block */
} ContextOverride;

static PyObject *create_override(PyObject *type, PyObject *const *args, size_t count, PyObject *keywords) {
    if (PyVectorcall_NARGS(count) != 2 || keywords || !PyContextVar_CheckExact(args[0]))
        return PyErr_Format(PyExc_TypeError, "ContextOverride() takes a ContextVar and a value");
    ContextOverride *self = (ContextOverride *)PyType_GenericAlloc((PyTypeObject *)type, 0);
    if (self) {
        self->variable = Py_NewRef(args[0]);
        self->value = Py_NewRef(args[1]);
    }
    return (PyObject *)self;
}

static PyObject *enter_block(ContextOverride *self, PyObject *Py_UNUSED(nothing)) {
    if (self->token)
        return PyErr_Format(PyExc_RuntimeError, "a ContextOverride is not reentrant");
    self->token = PyContextVar_Set(self->variable, self->value);
    return self->token ? Py_NewRef(Py_None) : NULL;
}

/* The reset fails if a generator or coroutine is closed in another context, which has nothing to restore. */
static void reset_variable(ContextOverride *self) {
    PyObject *token = self->token, *type, *error, *traceback;
    if (!token)
        return;
    self->token = NULL;
    PyErr_Fetch(&type, &error, &traceback);
    PyContextVar_Reset(self->variable, token);
    Py_DECREF(token);
    PyErr_Restore(type, error, traceback);
}

static PyObject *exit_block(ContextOverride *self, PyObject *const *Py_UNUSED(args), Py_ssize_t Py_UNUSED(count)) {
    reset_variable(self);
    Py_RETURN_NONE;
}

static int traverse_override(ContextOverride *self, visitproc visit, void *arg) {
    Py_VISIT(self->variable);
    Py_VISIT(self->value);
    Py_VISIT(self->token);
    return 0;
}

/* A few bytecodes of a `with` statement are outside its exception handler. Unwinding then drops this object. */
static void deallocate_override(ContextOverride *self) {
    PyObject_GC_UnTrack(self);
    PyObject_CallFinalizer((PyObject *)self);
    Py_XDECREF(self->token);
    Py_DECREF(self->variable);
    Py_DECREF(self->value);
    PyObject_GC_Del(self);
}

static PyTypeObject override_type = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "shadowcap._interrupts.ContextOverride",
    .tp_basicsize = sizeof(ContextOverride),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC,
    .tp_vectorcall = create_override,
    .tp_traverse = (traverseproc)traverse_override,
    .tp_finalize = (destructor)reset_variable,
    .tp_dealloc = (destructor)deallocate_override,
    .tp_methods = (PyMethodDef[]){
        {"__enter__", (PyCFunction)enter_block, METH_NOARGS, NULL},
        {"__exit__", (PyCFunction)(void (*)(void))exit_block, METH_FASTCALL, NULL},
        {0},
    },
};

int sc_override_export(const char *module_name) {
    PyObject *module = PyImport_AddModule(module_name);
    if (module && PyModule_AddType(module, &override_type) == 0)
        return 0;
    PyErr_WriteUnraisable(module);
    return -1;
}
