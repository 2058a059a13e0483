/* Filters a frame's records without creating a Python object for each. ring.py documents the functions. */
#ifndef SHADOWCAP_EVENT_FILTER_H
#define SHADOWCAP_EVENT_FILTER_H

#include <Python.h>

PyObject *sc_filter_records(PyObject *module, PyObject *args);
PyObject *sc_find_event_indexes(PyObject *module, PyObject *args);
PyObject *sc_collect_run_numbers(PyObject *module, PyObject *args);

#endif
