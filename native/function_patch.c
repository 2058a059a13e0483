#include <Python.h>

#include "function_patch.h"
#include "guard.h"

#include <dlfcn.h>
#include <netinet/in.h>
#include <stdbool.h>
#include <string.h>
#include <sys/socket.h>

#define AS(type, function) ((type)(void (*)(void))(function))
#define CONVENTION(definition) ((definition)->ml_flags & ~(METH_CLASS | METH_COEXIST))

typedef PyObject *(*fast_function)(PyObject *, PyObject *const *, Py_ssize_t);
typedef PyObject *(*fast_keywords_function)(PyObject *, PyObject *const *, Py_ssize_t, PyObject *);

/* Never freed: another library may hold a stub's address indefinitely. */
typedef struct {
    PyMethodDef *definition;
    PyCFunction stub, original;
    bool is_installed;
    PyInterpreterState *interpreter;
    PyObject *before, *after; /* handlers, or None */
    PyObject *ignored_modules;        /* a set of the modules whose calls bypass the handlers */
    PyObject *context;        /* a context variable; calls bypass the handlers while its value is a `skipped_type` */
    PyObject *skipped_type;
    int is_guard; /* `before` also gets the keywords, and decides for the system calls beneath it */
} function_patch;

/* A call in any convention. `object` is the one argument or the tuple; `keywords` a dict or a tuple of names. */
typedef struct {
    PyObject *self, *object, *keywords;
    PyObject *const *vector;
    Py_ssize_t count;
} call_arguments;

#define REPEAT_EIGHT(macro, high)                                                                                      \
    macro(high##0) macro(high##1) macro(high##2) macro(high##3) macro(high##4) macro(high##5) macro(high##6)           \
        macro(high##7)
/* The numbers are octal. */
#define FOR_EACH_PATCH(macro)                                                                                          \
    REPEAT_EIGHT(macro, 00)                                                                                            \
    REPEAT_EIGHT(macro, 01) REPEAT_EIGHT(macro, 02) REPEAT_EIGHT(macro, 03) REPEAT_EIGHT(macro, 04)                    \
        REPEAT_EIGHT(macro, 05) REPEAT_EIGHT(macro, 06) REPEAT_EIGHT(macro, 07) REPEAT_EIGHT(macro, 010)               \
            REPEAT_EIGHT(macro, 011) REPEAT_EIGHT(macro, 012) REPEAT_EIGHT(macro, 013) REPEAT_EIGHT(macro, 014)
#define MAX_PATCHES 104

static function_patch patches[MAX_PATCHES];
static int patch_count;
static PyObject *name_key;

static PyObject *call_original(const function_patch *patch, const call_arguments *invocation) {
    switch (CONVENTION(patch->definition)) {
    case METH_VARARGS | METH_KEYWORDS:
        return AS(PyCFunctionWithKeywords, patch->original)(invocation->self, invocation->object, invocation->keywords);
    case METH_FASTCALL:
        return AS(fast_function, patch->original)(invocation->self, invocation->vector, invocation->count);
    case METH_FASTCALL | METH_KEYWORDS:
        return AS(fast_keywords_function, patch->original)(invocation->self, invocation->vector, invocation->count,
                                                           invocation->keywords);
    default:
        return patch->original(invocation->self, invocation->object);
    }
}

/* The positional arguments, followed by the values of the keywords. */
static PyObject *pack_arguments(const function_patch *patch, const call_arguments *invocation) {
    if (patch->definition->ml_flags & METH_VARARGS) {
        if (!invocation->keywords) return Py_NewRef(invocation->object);
        PyObject *values = PyDict_Values(invocation->keywords);
        if (!values) return NULL;
        PyObject *arguments = PyList_SetSlice(values, 0, 0, invocation->object) ? NULL : PyList_AsTuple(values);
        Py_DECREF(values);
        return arguments;
    }
    if (patch->definition->ml_flags & METH_O) return PyTuple_Pack(1, invocation->object);
    Py_ssize_t count = invocation->count + (invocation->keywords ? PyTuple_GET_SIZE(invocation->keywords) : 0);
    PyObject *arguments = PyTuple_New(count);
    for (Py_ssize_t index = 0; arguments && index < count; index++)
        PyTuple_SET_ITEM(arguments, index, Py_NewRef(invocation->vector[index]));
    return arguments;
}

static bool should_bypass(const function_patch *patch) {
    /* A definition is shared by every interpreter, and is still called while this one is finalized. */
    if (!Py_IsInitialized() || PyInterpreterState_Get() != patch->interpreter) return true;
    PyObject *globals = PyEval_GetGlobals(), *context_value;
    if (!globals) return true;
    PyObject *module = PyDict_GetItem(globals, name_key);
    if (module && PyUnicode_CheckExact(module) && PySet_Contains(patch->ignored_modules, module) > 0) return true;
    if (patch->skipped_type == Py_None || PyContextVar_Get(patch->context, Py_None, &context_value)) return false;
    bool is_skipped = (PyObject *)Py_TYPE(context_value) == patch->skipped_type;
    Py_DECREF(context_value);
    return is_skipped;
}

static PyObject *call_check(const function_patch *patch, const call_arguments *invocation) {
    if (!invocation->keywords || PyTuple_Check(invocation->keywords)) {
        call_arguments positional = *invocation;
        positional.keywords = NULL;
        PyObject *keywords = PyDict_New();
        for (Py_ssize_t index = 0; keywords && invocation->keywords && index < PyTuple_GET_SIZE(invocation->keywords);
             index++)
            if (PyDict_SetItem(keywords, PyTuple_GET_ITEM(invocation->keywords, index),
                               invocation->vector[invocation->count + index]))
                Py_CLEAR(keywords);
        if (!keywords) return NULL;
        return PyObject_CallFunction(patch->before, "ONN", invocation->self, pack_arguments(patch, &positional),
                                     keywords);
    }
    return PyObject_CallFunctionObjArgs(patch->before, invocation->self, invocation->object, invocation->keywords,
                                        NULL);
}

static PyObject *dispatch_guard(const function_patch *patch, const call_arguments *invocation) {
    if (should_bypass(patch)) return call_original(patch, invocation);
    PyObject *result = call_check(patch, invocation);
    if (result != Py_NotImplemented) return result;
    bool was_checked = sc_is_checked;
    sc_is_checked = true;
    Py_SETREF(result, call_original(patch, invocation));
    sc_is_checked = was_checked;
    if (result && patch->after != Py_None)
        Py_SETREF(result, PyObject_CallFunction(patch->after, "ONO", invocation->self,
                                                pack_arguments(patch, invocation), result));
    return result;
}

static PyObject *dispatch_call(const function_patch *patch, const call_arguments *invocation) {
    if (patch->is_guard) return dispatch_guard(patch, invocation);
    if (should_bypass(patch)) return call_original(patch, invocation);
    PyObject *arguments = pack_arguments(patch, invocation);
    if (!arguments) return NULL;
    PyObject *result = patch->before == Py_None
                           ? Py_NewRef(Py_NotImplemented)
                           : PyObject_CallFunctionObjArgs(patch->before, invocation->self, arguments, NULL);
    if (result == Py_NotImplemented) {
        Py_SETREF(result, call_original(patch, invocation));
        if (result && patch->after != Py_None)
            Py_SETREF(result, PyObject_CallFunctionObjArgs(patch->after, invocation->self, arguments, result, NULL));
    }
    Py_DECREF(arguments);
    return result;
}

/* A C function carries no state, so each patch has a stub of its own in each convention. */
#define DEFINE_STUBS(n)                                                                                         \
    static PyObject *plain_##n(PyObject *self, PyObject *object) {                                              \
        return dispatch_call(&patches[n], &(call_arguments){self, object, NULL, NULL, 0});                                       \
    }                                                                                                           \
    static PyObject *keywords_##n(PyObject *self, PyObject *object, PyObject *keywords) {                       \
        return dispatch_call(&patches[n], &(call_arguments){self, object, keywords, NULL, 0});                                   \
    }                                                                                                           \
    static PyObject *fast_##n(PyObject *self, PyObject *const *vector, Py_ssize_t count) {                      \
        return dispatch_call(&patches[n], &(call_arguments){self, NULL, NULL, vector, count});                                   \
    }                                                                                                           \
    static PyObject *fast_keywords_##n(PyObject *self, PyObject *const *vector, Py_ssize_t count, PyObject *names) { \
        return dispatch_call(&patches[n], &(call_arguments){self, NULL, names, vector, count});                                  \
    }
FOR_EACH_PATCH(DEFINE_STUBS)

#define LIST_STUBS(n) \
    {plain_##n, AS(PyCFunction, keywords_##n), AS(PyCFunction, fast_##n), AS(PyCFunction, fast_keywords_##n)},
static const PyCFunction stubs[MAX_PATCHES][4] = {FOR_EACH_PATCH(LIST_STUBS)};

static PyCFunction select_stub(const PyMethodDef *definition, int number) {
    switch (CONVENTION(definition)) {
    case METH_NOARGS:
    case METH_O:
    case METH_VARARGS:
        return stubs[number][0];
    case METH_VARARGS | METH_KEYWORDS:
        return stubs[number][1];
    case METH_FASTCALL:
        return stubs[number][2];
    case METH_FASTCALL | METH_KEYWORDS:
        return stubs[number][3];
    default:
        return NULL;
    }
}

/* Searches the owner's method table, because a mock may have replaced its attribute. */
static PyMethodDef *find_definition(PyObject *owner, const char *name) {
    PyModuleDef *module = PyModule_Check(owner) ? PyModule_GetDef(owner) : NULL;
    PyMethodDef *table = PyType_Check(owner) ? ((PyTypeObject *)owner)->tp_methods : module ? module->m_methods : NULL;
    for (; table && table->ml_name; table++)
        if (!strcmp(table->ml_name, name)) return table;
    PyErr_Format(PyExc_AttributeError, "%R has no built-in function %s", owner, name);
    return NULL;
}

static PyObject *get_builtin(PyObject *Py_UNUSED(module), PyObject *arguments) {
    PyObject *owner;
    const char *name;
    if (!PyArg_ParseTuple(arguments, "O!s", &PyModule_Type, &owner, &name)) return NULL;
    PyMethodDef *definition = find_definition(owner, name);
    return definition ? PyCFunction_New(definition, owner) : NULL;
}

static PyObject *create_patch(PyObject *Py_UNUSED(module), PyObject *arguments) {
    PyObject *owner;
    const char *name;
    function_patch patch = {.interpreter = PyInterpreterState_Get()};
    if (!PyArg_ParseTuple(arguments, "OsOOO!O!O|p", &owner, &name, &patch.before, &patch.after, &PySet_Type,
                          &patch.ignored_modules, &PyContextVar_Type, &patch.context, &patch.skipped_type,
                          &patch.is_guard))
        return NULL;
    if (!(patch.definition = find_definition(owner, name))) return NULL;
    if (patch_count == MAX_PATCHES || !(patch.stub = select_stub(patch.definition, patch_count)))
        return PyErr_Format(PyExc_RuntimeError, "there is no stub for %s", name);
    Py_INCREF(arguments); /* owns every reference that the patch borrows */
    patches[patch_count] = patch;
    return PyLong_FromLong(patch_count++);
}

static function_patch *get_patch(PyObject *number) {
    long index = PyLong_AsLong(number);
    if (index >= 0 && index < patch_count) return &patches[index];
    PyErr_SetString(PyExc_IndexError, "the patch index is out of range");
    return NULL;
}

/* Whether another library has wrapped our stub, and so calls it as its original. A library that patched earlier and
 * has restored its own original has removed our stub: the pointer then lies in the definition's own object file. */
static bool is_wrapped(const function_patch *patch) {
    PyCFunction current = patch->definition->ml_meth;
    if (!patch->is_installed || current == patch->stub || current == patch->original) return false;
    Dl_info code, table;
    return !dladdr((void *)current, &code) || !dladdr(patch->definition, &table) || code.dli_fbase != table.dli_fbase;
}

static PyObject *install_patch(PyObject *Py_UNUSED(module), PyObject *number) {
    function_patch *patch = get_patch(number);
    if (!patch) return NULL;
    /* Wrapping a chain that already contains the stub would recurse forever. */
    if (patch->definition->ml_meth != patch->stub && !is_wrapped(patch)) {
        patch->original = patch->definition->ml_meth;
        patch->definition->ml_meth = patch->stub;
    }
    patch->is_installed = true;
    Py_RETURN_NONE;
}

static PyObject *uninstall_patch(PyObject *Py_UNUSED(module), PyObject *number) {
    function_patch *patch = get_patch(number);
    if (!patch) return NULL;
    if (is_wrapped(patch)) Py_RETURN_FALSE;
    if (patch->definition->ml_meth == patch->stub) patch->definition->ml_meth = patch->original;
    patch->is_installed = false;
    Py_RETURN_TRUE;
}

int sc_function_patch_export(uintptr_t module) {
    static PyMethodDef functions[] = {
        {"get_builtin", get_builtin, METH_VARARGS, NULL},
        {"create_patch", create_patch, METH_VARARGS, NULL},
        {"install_patch", install_patch, METH_O, NULL},
        {"uninstall_patch", uninstall_patch, METH_O, NULL},
        {NULL, NULL, 0, NULL},
    };
    name_key = PyUnicode_InternFromString("__name__");
    return name_key ? PyModule_AddFunctions((PyObject *)module, functions) : -1;
}

int sc_get_listening_port(int fd) {
    union {
        struct sockaddr any;
        struct sockaddr_in v4;
        struct sockaddr_in6 v6;
    } address;
    int type;
    socklen_t size = sizeof address, peer_size = sizeof address, type_size = sizeof type;
    /* macOS cannot be asked for SO_ACCEPTCONN, so there a stream that has a port and no peer counts. */
    if (getsockopt(fd, SOL_SOCKET, SO_TYPE, &type, &type_size) || type != SOCK_STREAM) return 0;
#ifdef __linux__
    if (getsockopt(fd, SOL_SOCKET, SO_ACCEPTCONN, &type, &type_size) || !type) return 0;
#endif
    if (!getpeername(fd, &address.any, &peer_size) || getsockname(fd, &address.any, &size)) return 0;
    if (address.any.sa_family == AF_INET) return ntohs(address.v4.sin_port);
    return address.any.sa_family == AF_INET6 ? ntohs(address.v6.sin6_port) : 0;
}
