/* Runs no Python code, so no container can change during a traversal. */
#include <Python.h>

#include <stdbool.h>

#include "secret_prefilter.h"
#include "size.h"

enum { CACHE_SLOTS = 16, MIN_CACHED_SIZE = 256 };

typedef struct {
    size_t size, limit;
    /* Large containers already visited, so that shared references usually reach the limit in a few steps. */
    PyObject *cached[CACHE_SLOTS];
    size_t cached_sizes[CACHE_SLOTS];
} traversal;

static size_t get_leaf_size(PyObject *value) {
    if (PyUnicode_CheckExact(value))
        return 1 + (size_t)PyUnicode_GET_LENGTH(value);
    if (PyLong_CheckExact(value)) {
        int overflow;
        long long number = PyLong_AsLongLongAndOverflow(value, &overflow);
        return overflow ? 9 : number < -32768 || number > 65535 ? 5 : 1;
    }
    if (PyBytes_CheckExact(value) || PyByteArray_CheckExact(value))
        return 2 + (size_t)Py_SIZE(value);
    if (PyMemoryView_Check(value))
        return 2 + (size_t)PyMemoryView_GET_BUFFER(value)->len;
    return PyFloat_CheckExact(value) ? 9 : 1;
}

/* Returns false once the size exceeds the limit, or if the value is nested too deeply. */
static bool add_size(traversal *state, PyObject *value, int depth) {
    bool is_dict = PyDict_CheckExact(value);
    if (!is_dict && !PyList_CheckExact(value) && !PyTuple_CheckExact(value))
        return (state->size += get_leaf_size(value)) <= state->limit;
    size_t slot = (uintptr_t)value * 0x9E3779B97F4A7C15u >> 60, start = state->size;
    if (state->cached[slot] == value)
        return (state->size += state->cached_sizes[slot]) <= state->limit;
    if (depth > SC_MAX_DEPTH || ++state->size > state->limit)
        return false;
    if (is_dict) {
        PyObject *key, *item;
        for (Py_ssize_t position = 0; PyDict_Next(value, &position, &key, &item);)
            if (!add_size(state, key, depth + 1) || !add_size(state, item, depth + 1))
                return false;
    } else {
        for (Py_ssize_t index = 0; index < Py_SIZE(value); index++)
            if (!add_size(state, PySequence_Fast_ITEMS(value)[index], depth + 1))
                return false;
    }
    if (state->size - start >= MIN_CACHED_SIZE) {
        state->cached[slot] = value;
        state->cached_sizes[slot] = state->size - start;
    }
    return true;
}

static PyObject *estimate_size(PyObject *Py_UNUSED(module), PyObject *const *args, Py_ssize_t count) {
    if (count < 1)
        return PyErr_Format(PyExc_TypeError, "estimate_size() takes a limit and values");
    traversal state = {.limit = PyLong_AsSize_t(args[0])};
    if (PyErr_Occurred())
        return NULL;
    for (Py_ssize_t index = 1; index < count; index++)
        if (!add_size(&state, args[index], 0))
            return PyLong_FromSize_t(state.size > state.limit ? state.limit + 1 : (size_t)PY_SSIZE_T_MAX);
    return PyLong_FromSize_t(state.size);
}

int sc_size_export(const char *module_name) {
    static PyMethodDef functions[] = {
        {"estimate_size", (PyCFunction)(void (*)(void))estimate_size, METH_FASTCALL, NULL},
        {0},
    };
    PyObject *module = PyImport_AddModule(module_name);
    if (module && PyModule_AddFunctions(module, functions) == 0)
        return 0;
    PyErr_WriteUnraisable(module);
    return -1;
}
