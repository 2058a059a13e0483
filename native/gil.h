/* The ring, the prefilter and the function patches rely on the GIL, but cffi declares that its modules do not.
 * This header precedes cffi's generated PyInit function, and reverses that declaration. */
#ifndef SHADOWCAP_GIL_H
#define SHADOWCAP_GIL_H

#ifdef Py_GIL_DISABLED
static PyObject *require_gil(PyObject *module) {
    if (module && PyUnstable_Module_SetGIL(module, Py_MOD_GIL_USED) < 0)
        Py_CLEAR(module);
    return module;
}
#define _cffi_init(...) require_gil(_cffi_init(__VA_ARGS__))
#endif

#endif
